//! Results on standard output. Colour shows only on a terminal, and a closed pipe is no error.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
};

use anstream::ColorChoice;
use anstyle::{AnsiColor, Style};
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::model::text;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const WARY: Style = AnsiColor::Yellow.on_default();
pub const HEADING: Style = Style::new().bold();
pub const QUIET: Style = Style::new().dimmed();

pub type Out<'a> = &'a mut BufWriter<io::StdoutLock<'static>>;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct OutputFlag {
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

impl OutputFlag {
    /// What stands between two documents, for a format that programs read.
    pub fn separator(&self) -> Option<&'static str> {
        match self.output {
            Format::Table => None,
            Format::Json => Some(""),
            Format::Yaml => Some("---\n"),
        }
    }

    pub fn show(
        &self,
        data: &impl Serialize,
        table: impl FnOnce(Out) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        print(|out| match self.output {
            Format::Table => table(out),
            Format::Json => serde_json::to_writer_pretty(&mut *out, data)
                .map_err(io::Error::from)
                .and_then(|()| writeln!(out)),
            Format::Yaml => write_yaml(out, data),
        })
    }
}

fn write_yaml(out: Out, data: &impl Serialize) -> io::Result<()> {
    // A message that is not folded can be found with grep, and is quicker to write.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_io_writer_with_options(out, data, options).map_err(|error| match error {
        serde_saphyr::ser::Error::IO { error } => error,
        other => io::Error::other(other),
    })
}

pub fn print(write: impl FnOnce(Out) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Anyone's text, made plain and then styled.
pub fn paint(style: Style, words: impl Display) -> String {
    static HAS_COLOUR: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        anstream::AutoStream::choice(&io::stdout()) != ColorChoice::Never
    });
    let words = plain(words);
    if *HAS_COLOUR {
        format!("{style}{words}{style:#}")
    } else {
        words
    }
}

pub fn plain(words: impl Display) -> String {
    text::printable(&words.to_string())
}

/// Aligned columns with no rules.
pub fn table(
    out: Out,
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let mut table = comfy_table::Table::new();
    table
        .load_style(comfy_table::presets::NOTHING)
        .set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(plain)));
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 3)));
    writeln!(out, "{}", table.trim_fmt())
}

/// A list that is worked out while it is written, so that it is never in memory whole.
pub struct Lazy<F>(pub F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Lazy<F> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}
