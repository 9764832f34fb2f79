//! One workload's row for people: the nodes grouped by cause, the nearest miss first.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use super::{
    groups::{Group, by_cause, by_doubts},
    row::{Matcher, Outcome, Row},
};
use crate::{
    cli::output::{BAD, GOOD, HEADING, Out, QUIET, WARY, paint},
    model::text,
    placement::{Rejection, Verdict},
};

/// For each verdict.
const GROUPS_SHOWN: usize = 8;
const NAMES_SHOWN: usize = 4;

pub fn write(out: Out, matcher: &Matcher, row: &Row) -> io::Result<()> {
    let with = |verdict| Vec::from_iter(row.outcomes.iter().filter(|it| it.verdict == verdict));
    let [fitting, unknown, failing] = [Verdict::Fits, Verdict::Unknown, Verdict::No].map(with);
    let headline = headline(fitting.len(), unknown.len(), row.outcomes.len());
    writeln!(out, "{}  {headline}", paint(HEADING, &row.pod.workload))?;
    if let Some(live) = &matcher.scene.live {
        if let Some(node) = &live.node {
            let note = format!("it has the node {node} already, and is judged as if it had none");
            writeln!(out, "  {}", paint(QUIET, note))?;
        }
        if let Some(message) = &live.scheduler_message {
            writeln!(
                out,
                "  {}",
                paint(QUIET, format!("the scheduler says: {message}"))
            )?;
        }
    }

    write_fitting(out, fitting)?;
    let in_doubt = by_doubts(unknown);
    for group in in_doubt.iter().take(GROUPS_SHOWN) {
        writeln!(out, "  {} {}", paint(WARY, "unknown"), names(group))?;
        for doubt in &group[0].judgement.doubts {
            writeln!(out, "      not checked: {}", doubt.what)?;
        }
    }
    write_hidden(out, &paint(WARY, "unknown"), &in_doubt)?;

    let held_up = row
        .outcomes
        .iter()
        .filter(|it| !it.obstacles_now.is_empty());
    let held_up = by_cause(held_up.collect(), |it| &it.obstacles_now);
    for group in held_up.iter().take(GROUPS_SHOWN) {
        writeln!(
            out,
            "  {} beside the running pods there is no room on {}",
            paint(WARY, "now"),
            names(group)
        )?;
        write_reasons(out, matcher, row, group, &group[0].obstacles_now)?;
    }
    write_hidden(out, &paint(WARY, "now"), &held_up)?;
    write_failing(out, matcher, row, failing)?;

    for what in &row.not_checked {
        writeln!(out, "  {}", paint(WARY, format!("not checked: {what}")))?;
    }
    for line in &row.advice {
        writeln!(out, "  {}", paint(WARY, format!("advice: {line}")))?;
    }
    Ok(())
}

fn headline(fitting: usize, unknown: usize, all: usize) -> String {
    let all = text::count(all, "node");
    match (fitting, unknown) {
        (0, 0) => paint(BAD, format!("fits 0 of {all}")),
        (0, _) => paint(WARY, format!("unknown on {unknown} of {all}")),
        (_, 0) => paint(GOOD, format!("fits {fitting} of {all}")),
        _ => paint(
            GOOD,
            format!("fits {fitting} of {all}, unknown on {unknown}"),
        ),
    }
}

fn write_fitting(out: Out, mut fitting: Group) -> io::Result<()> {
    let total = |outcome: &Outcome| outcome.score.map_or(0, |score| score.total);
    fitting.sort_by_key(|outcome| Reverse(total(outcome)));
    let ranks = Vec::from_iter(fitting.chunk_by(|a, b| total(a) == total(b)));
    for rank in ranks.iter().take(GROUPS_SHOWN) {
        write!(out, "  {} {}", paint(GOOD, "yes"), names(rank))?;
        match ranks.len() {
            1 => writeln!(out)?,
            _ => writeln!(out, " (score {})", total(rank[0]))?,
        }
    }
    write_hidden(out, &paint(GOOD, "yes"), &ranks)
}

fn write_failing(out: Out, matcher: &Matcher, row: &Row, failing: Group) -> io::Result<()> {
    let groups = by_cause(failing, |it| &it.judgement.rejections);
    for group in groups.iter().take(GROUPS_SHOWN) {
        writeln!(out, "  {}  {}", paint(BAD, "no"), names(group))?;
        write_reasons(out, matcher, row, group, &group[0].judgement.rejections)?;
    }
    write_hidden(out, &paint(BAD, "no "), &groups)
}

/// Counts the nodes of the groups that were not shown.
fn write_hidden<T>(out: Out, word: &str, groups: &[impl AsRef<[T]>]) -> io::Result<()> {
    let hidden = groups.iter().skip(GROUPS_SHOWN);
    match hidden.map(|group| group.as_ref().len()).sum::<usize>() {
        0 => Ok(()),
        count => writeln!(out, "  {word} {count} more; -o json lists them"),
    }
}

/// `rejections` are those of the group's first node, whose amounts and values may not be the others'.
fn write_reasons(
    out: Out,
    matcher: &Matcher,
    row: &Row,
    group: &Group,
    rejections: &[Rejection],
) -> io::Result<()> {
    let node = group[0].node;
    let occupancy = matcher.scene.occupancy.as_ref();
    for rejection in rejections {
        let explanation = matcher.explainer.explain(row.pod, rejection);
        let has_it = |it: &&Outcome| {
            it.judgement
                .rejections
                .iter()
                .chain(&it.obstacles_now)
                .any(|own| own == rejection)
        };
        match group.iter().all(has_it) {
            true => writeln!(out, "      {}", explanation.problem)?,
            false => writeln!(out, "      on {}: {}", node.name, explanation.problem)?,
        }
        let holders = occupancy
            .filter(|_| rejection.is_held())
            .map(|it| it.holders(node, rejection));
        if let Some(holders) = holders.filter(|holders| !holders.is_empty()) {
            let holders = text::some_of(&holders, NAMES_SHOWN, ", ");
            writeln!(
                out,
                "        {}",
                paint(QUIET, format!("held on {} by {holders}", node.name))
            )?;
        }
        let fix = explanation.fix((group.len() == 1).then_some(&node.name));
        writeln!(out, "        {}", paint(QUIET, format!("fix: {fix}")))?;
    }
    Ok(())
}

fn names(outcomes: &[&Outcome]) -> String {
    let names = Vec::from_iter(outcomes.iter().map(|outcome| &outcome.node.name));
    text::some_of(&names, NAMES_SHOWN, ", ")
}
