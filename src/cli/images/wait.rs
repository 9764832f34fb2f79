//! `images wait`. It makes a request of its own, and believes only the reports that answer it.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::{
    fleet_node::{self, Question},
    fleet_watch::{FleetWatch, NodesByName},
    progress::ProgressLines,
    store::{ListStore, MadeRequest, StoreFlags},
    tally::Tally,
};
use crate::{
    cli::{
        Answer,
        output::{BAD, GOOD, Out, OutputFlag, paint, plain},
    },
    config::{Span, image_list::ImageList},
    model::{image::ImageSource, text},
};

/// Once it cannot succeed, the other nodes get this long to report, so that no cause is missing.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// A tag that moves during a rollout leaves the first nodes behind, so they are asked again.
const MAX_REQUESTS: usize = 3;

/// Wait until every node that should have these images has them, at the digests that their tags have now
#[derive(clap::Args)]
#[command(
    after_help = "A node should have an image if the image list, the config or a workload labelled for prefetch \
asks for it there.

Exit codes:
  0  every node that should have the images has them
  1  time ran out, or waiting cannot help, as when a pull cannot succeed or no node needs an image
  2  the list is invalid; also bad usage or input, or an error"
)]
pub struct WaitArgs {
    /// The images, named as in `images list`
    #[arg(value_name = "IMAGE", required = true)]
    images: Vec<ImageSource>,
    /// Only the nodes of this pool
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    #[command(flatten)]
    waiting: WaitFlags,
    #[command(flatten)]
    store: StoreFlags,
}

#[derive(clap::Args)]
pub struct WaitFlags {
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "30m")]
    timeout: Span,
    #[command(flatten)]
    pub output: OutputFlag,
}

impl WaitArgs {
    pub async fn run(self) -> Result<Answer> {
        let rollout = Rollout {
            store: &self.store.connect().await?,
            sources: &self.images,
            pool: self.pool.as_deref(),
        };
        rollout.wait(rollout.request().await?, &self.waiting).await
    }
}

pub struct Rollout<'a> {
    pub store: &'a ListStore,
    pub sources: &'a [ImageSource],
    pub pool: Option<&'a str>,
}

#[derive(Serialize)]
struct Outcome<'a> {
    done: bool,
    /// Why it is not done.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    images: Vec<Tally<'a>>,
}

impl Rollout<'_> {
    async fn request(&self) -> Result<MadeRequest> {
        let no_edit = |_: &mut _| ();
        self.store
            .edit_and_request(self.sources, self.pool, no_edit)
            .await
    }

    pub async fn wait(&self, mut request: MadeRequest, flags: &WaitFlags) -> Result<Answer> {
        let names = Vec::from_iter(self.sources.iter().map(ToString::to_string));
        let deadline = Instant::now() + flags.timeout.0;
        let mut fleet = FleetWatch::new(&self.store.cluster);
        let mut progress = ProgressLines::new();
        let mut requests_made = 1;
        let mut give_up_at = None;
        loop {
            let nodes = fleet.next(deadline).await?;
            let images = Vec::from_iter(names.iter().map(|it| self.tally(it, &request, nodes)));
            progress.show(&images);

            let are_everywhere = images.iter().all(Tally::is_everywhere);
            let is_mixed = images.iter().any(Tally::has_mixed_versions);
            if are_everywhere && is_mixed && requests_made < MAX_REQUESTS {
                request = self.request().await?;
                requests_made += 1;
                continue;
            }

            let now = Instant::now();
            let dead_end = self.dead_end(&images, nodes);
            give_up_at = dead_end.as_ref().and(give_up_at.or(Some(now + LAST_WORDS)));
            let seems_done = are_everywhere && !is_mixed;
            if seems_done || now >= give_up_at.unwrap_or(deadline).min(deadline) {
                drop(progress);
                let error = match seems_done {
                    true => self.withdrawal(&request.list).await?,
                    false => Some(dead_end.unwrap_or("time has run out".into())),
                };
                let done = error.is_none();
                let outcome = Outcome {
                    done,
                    error,
                    images,
                };
                flags.output.show(&outcome, |out| outcome.write(out))?;
                return Ok(done.into());
            }
        }
    }

    fn tally<'a>(
        &self,
        image: &'a str,
        request: &MadeRequest,
        nodes: &'a NodesByName,
    ) -> Tally<'a> {
        let entries = request.list.images.iter();
        let question = Question {
            image,
            namespace: &self.store.namespace,
            request: Some(request.number),
            listed: &Vec::from_iter(entries.filter(|entry| entry.source.to_string() == image)),
            awaits_every_node: true,
            now: Timestamp::now(),
        };
        let in_pool = nodes
            .values()
            .flatten()
            .filter(|node| node.is_in(self.pool));
        Tally::of(
            image,
            in_pool.filter_map(|node| Some((node, node.standing(&question)?))),
        )
    }

    /// Names an image that left the list during the wait. The nodes that lack it then stop counting,
    /// which would otherwise look like success.
    async fn withdrawal(&self, before: &ImageList) -> Result<Option<String>> {
        let now = self.store.read().await??;
        let withdrawn = before.first_missing_from(&now, self.sources);
        Ok(withdrawn.map(|image| format!("{image} was taken off the list meanwhile")))
    }

    /// Why waiting any longer would not help.
    fn dead_end(&self, images: &[Tally], nodes: &NodesByName) -> Option<String> {
        let nodes = nodes.values().flatten();
        if let Some(why) = fleet_node::why_none_follows(nodes, &self.store.namespace, self.pool) {
            return Some(why);
        }
        images.iter().find_map(|tally| {
            let image = tally.image;
            if tally.nodes == 0 {
                Some(format!("no node wants {image}"))
            } else if tally.has_final_failure {
                Some(format!(
                    "{image} cannot be pulled, and trying again would not help"
                ))
            } else if tally.is_everywhere() && tally.has_mixed_versions() {
                Some(format!(
                    "nodes keep getting different images for {image}; is a mirror behind?"
                ))
            } else {
                None
            }
        })
    }
}

impl Outcome<'_> {
    fn write(&self, out: Out) -> io::Result<()> {
        for tally in &self.images {
            let style = if tally.is_everywhere() { GOOD } else { BAD };
            writeln!(out, "{}: {}", plain(tally.image), paint(style, tally))?;
            for (digest, count) in &tally.digests {
                writeln!(out, "  {}: {}", text::count(*count, "node"), plain(digest))?;
            }
            for cause in &tally.causes {
                writeln!(out, "  {}", plain(cause))?;
            }
        }
        match &self.error {
            Some(error) => writeln!(out, "{}", paint(BAD.bold(), format!("Not done: {error}"))),
            None => Ok(()),
        }
    }
}
