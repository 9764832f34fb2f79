//! `images add`.

use std::{
    io::{self, Write},
    num::NonZeroU16,
};

use anyhow::Result;
use serde::Serialize;

use super::{
    fleet_node::{self, FleetNode},
    store::{ListStore, StoreFlags},
    wait::{Rollout, WaitFlags},
};
use crate::{
    cli::{
        Answer,
        model_flags::FileFlags,
        output::{Out, plain},
    },
    config::image_list::{ImageList, ListedImage, ListedSource},
    model::image::ImageSource,
};

/// Add images to the image list, so that the nodes pull them
#[derive(clap::Args)]
#[command(
    mut_arg("timeout", |flag| flag.requires("wait")),
    after_help = "If a tag is on the list already, the nodes check now whether it points to a newer image.

Exit codes:
  0  the list is written; with --wait, every node that should have the images has them
  1  with --wait, time ran out or waiting cannot help
  2  the list is invalid; also bad usage or input, or an error"
)]
pub struct AddArgs {
    /// Image names; oci://NAME for an image of weights; or hf://ORG/REPO[@REVISION] for a model
    #[arg(value_name = "IMAGE", required = true)]
    images: Vec<ListedSource>,
    /// Only on the nodes of this pool [default: every node]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Keep a new node's startup taint on, and so pods off it, until it has the images
    #[arg(long)]
    required: bool,
    /// Let at most this many nodes pull each image at once [default: all]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZeroU16>,
    /// Then wait until the nodes have them, as `images wait` does
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    waiting: WaitFlags,
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    store: StoreFlags,
}

#[derive(Serialize)]
struct Added<'a> {
    images: Vec<AddedImage>,
    /// With none, every node is to pull them.
    pool: Option<&'a str>,
}

/// With `--wait` it has more fields, and this one stays where it is.
#[derive(Serialize)]
struct AddedImage {
    image: String,
}

impl Added<'_> {
    fn write(&self, out: Out) -> io::Result<()> {
        let scope = self
            .pool
            .map_or("every node".into(), |pool| format!("pool {pool}"));
        for AddedImage { image } in &self.images {
            writeln!(out, "{}", plain(format!("{image} is wanted on {scope}")))?;
        }
        Ok(())
    }
}

impl AddArgs {
    pub async fn run(self) -> Result<Answer> {
        let mut sources = Vec::from_iter(self.images.iter().map(|it| it.0.clone()));
        self.files.apply_to(&mut sources, None)?;
        let store = self.store.connect().await?;

        let pool = self.pool.as_deref();
        let add = |list: &mut ImageList| {
            for source in &sources {
                list.add(self.entry(source));
            }
        };
        let request = store.edit_and_request(&sources, pool, add).await?;
        if self.wait {
            let rollout = Rollout {
                store: &store,
                sources: &sources,
                pool,
            };
            return rollout.wait(request, &self.waiting).await;
        }

        let names = sources.iter().map(ToString::to_string);
        let added = Added {
            images: names.map(|image| AddedImage { image }).collect(),
            pool,
        };
        self.waiting.output.show(&added, |out| added.write(out))?;
        warn_if_nobody_follows(&store, pool).await;
        Ok(Answer::Yes)
    }

    fn entry(&self, source: &ImageSource) -> ListedImage {
        ListedImage {
            source: source.clone(),
            pool: self.pool.clone(),
            is_required: self.required,
            parallel: self.parallel,
        }
    }
}

/// It is no error, since a pool may have been scaled to zero.
async fn warn_if_nobody_follows(store: &ListStore, pool: Option<&str>) {
    let nodes = match store.cluster.nodes().await {
        Ok(nodes) => Vec::from_iter(nodes.iter().filter_map(FleetNode::of)),
        Err(error) => return tracing::warn!("{error}"),
    };
    if let Some(why) = fleet_node::why_none_follows(nodes.iter(), &store.namespace, pool) {
        tracing::warn!("{}", plain(why));
    }
}
