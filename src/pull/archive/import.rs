//! Imports the images of one archive file.
//!
//! Every manifest is read and every layer is located before anything is recorded, so an archive
//! that is cut short changes no name on the node.

use std::{collections::BTreeMap, io, time::Instant};

use super::{ArchiveFile, contents::Archive, error::ArchiveError, listing};
use crate::{
    extract::{Stop, inflate::Compression, panics::contain},
    model::{
        condition::Reason,
        image::{ImageName, PullError},
        oci::Layer,
    },
    pull::{
        PullPath,
        context::{PullContext, may_continue},
        lease::LiveLease,
        records::{self, RecordExtras},
        stage::{self, LayerOrigin, QuotaShare, Stager},
    },
    registry::manifest::{self, ResolvedImage},
    runtime::{Containerd, RuntimeError, containerd::ContainerdLabels},
};

struct NamedImage<'a> {
    name: &'a ImageName,
    image: ResolvedImage,
}

#[derive(Default)]
struct ArchiveImages<'a> {
    /// An image that has several names is listed once for each.
    by_id: BTreeMap<String, Vec<NamedImage<'a>>>,
    /// Set if some image could not be read.
    first_error: Option<PullError>,
}

pub async fn import_file(
    context: &PullContext<'_>,
    containerd: &Containerd,
    file: &ArchiveFile,
) -> Result<PullPath, PullError> {
    let started = Instant::now();
    let archive = open(context, file).await?;
    let images = read_images(&archive, &context.puller.architecture).await;
    tracing::debug!(file = ?file.name, took = ?started.elapsed(), "read the archive");

    let image = format!("archive:{}", file.name.display());
    let mut live = LiveLease::take(context, containerd, &image).await?;
    let mut importer = Importer {
        context,
        live: &mut live,
        archive: &archive,
    };
    let outcome = importer.import_all(file, images).await;
    live.end_after(outcome).await
}

async fn open(context: &PullContext<'_>, file: &ArchiveFile) -> Result<Archive, ArchiveError> {
    let path = file.path.clone();
    let scratch = context.host.path(&context.runtime.image_folder);
    let disk = context.disk.clone();
    let cancel = context.cancel.clone();
    let progress = context.progress.clone();

    let guard = move || {
        // The size is not known yet. Any movement shows that a large archive has not stalled.
        progress.add(1);
        may_continue(&cancel, &disk)
    };
    let memory = memory_to_inflate(context, file);
    let memory = context.cancel.run_until_cancelled(memory).await;
    let memory = memory.ok_or(Stop::Cancelled)??;
    let opening = tokio::task::spawn_blocking(move || {
        let slots = memory.as_ref().map_or(0, QuotaShare::size);
        contain(|| Archive::open(&path, &scratch, slots, &guard))?
    });
    opening.await.map_err(io::Error::other)?
}

/// Inflating an archive counts against the same budget as unpacking layers does.
async fn memory_to_inflate(
    context: &PullContext<'_>,
    file: &ArchiveFile,
) -> Result<Option<QuotaShare>, ArchiveError> {
    let slots = match listing::compression_of(&file.path)? {
        Compression::Plain => return Ok(None),
        Compression::Zstd => listing::SLOTS_FOR_ZSTD,
        Compression::Gzip | Compression::Unsupported(_) => 1,
    };
    let budget = &context.puller.budget;
    Ok(Some(budget.set_aside(context.need, slots).await))
}

/// An image that cannot be read spoils no other in its archive.
async fn read_images<'a>(archive: &'a Archive, architecture: &str) -> ArchiveImages<'a> {
    let mut images = ArchiveImages::default();
    for (name, digest) in &archive.images {
        match read_image(archive, name, digest, architecture).await {
            Ok(image) => {
                let id = image.config.blob.digest.clone();
                images
                    .by_id
                    .entry(id)
                    .or_default()
                    .push(NamedImage { name, image });
            }
            Err(error) => {
                images.first_error.get_or_insert(error);
            }
        }
    }
    images
}

async fn read_image(
    archive: &Archive,
    name: &ImageName,
    digest: &str,
    architecture: &str,
) -> Result<ResolvedImage, PullError> {
    let image = manifest::read(archive, digest, architecture)
        .await
        .map_err(|error| PullError::new(Reason::ImageUnusable, format!("{name}: {error}")))?;
    for layer in &image.layers {
        archive.locate_blob(&layer.blob)?;
    }
    Ok(image)
}

struct Importer<'a> {
    context: &'a PullContext<'a>,
    live: &'a mut LiveLease,
    archive: &'a Archive,
}

impl Importer<'_> {
    /// Returns the path that the last image took, or the first error once all have been tried.
    async fn import_all(
        &mut self,
        file: &ArchiveFile,
        images: ArchiveImages<'_>,
    ) -> Result<PullPath, PullError> {
        let mut outcome = images.first_error.map_or(Ok(PullPath::Staged), Err);
        for (id, named_images) in &images.by_id {
            match self.import_one(file, id, named_images).await {
                // Any other failure, such as a full disk, would meet the next image too.
                Err(error) if error.reason != Reason::ImageUnusable => return Err(error),
                imported if outcome.is_ok() => outcome = imported,
                _ => {}
            }
        }
        outcome
    }

    async fn import_one(
        &mut self,
        file: &ArchiveFile,
        id: &str,
        named_images: &[NamedImage<'_>],
    ) -> Result<PullPath, PullError> {
        let mut path = PullPath::Staged;
        let mut names = Vec::new();
        for NamedImage { name, image } in named_images {
            let source = stage::source_label(name);
            path = self.unpack(&image.layers, &source).await?;

            let extras = RecordExtras::default();
            records::publish(self.context.runtime, &self.live.lease, name, image, &extras).await?;
            names.push(name.to_string());
        }
        let label = file.label(self.archive.images.len(), &names);
        self.live.lease.containerd.label_record(id, label).await?;
        Ok(path)
    }

    /// `labels` are for the blobs that are kept. Spegel reads them as soon as a blob is stored.
    async fn unpack(
        &mut self,
        layers: &[Layer],
        labels: &ContainerdLabels,
    ) -> Result<PullPath, PullError> {
        let context = self.context;
        let missing_bytes = stage::missing_bytes(&self.live.lease.containerd, layers).await?;
        context.disk.admit(missing_bytes)?;

        let path = self.stage_if_possible(layers, labels).await?;
        if let PullPath::Runtime(fallback) = &path {
            tracing::debug!("leaving the layers to the runtime, because {fallback}");
            let apply = async {
                tokio::select! {
                    outcome = self.apply_all(layers, labels) => outcome,
                    full = context.disk.until_full() => Err(full),
                }
            };
            context.unless_cancelled(apply).await??;
        }
        Ok(path)
    }

    async fn stage_if_possible(
        &mut self,
        layers: &[Layer],
        labels: &ContainerdLabels,
    ) -> Result<PullPath, PullError> {
        let context = self.context;
        let image = &self.live.lease.image;
        let containerd = &self.live.lease.containerd;
        let settings = match context.staging_settings(containerd, image).await {
            Ok(settings) => settings,
            Err(fallback) => return Ok(PullPath::Runtime(fallback)),
        };

        let mut offsets = BTreeMap::new();
        for layer in layers {
            let range = self.archive.locate_blob(&layer.blob)?;
            offsets.insert(&layer.blob.digest, range.start);
        }
        let origin = |layer: &Layer| LayerOrigin::Archive {
            file: self.archive.file.clone(),
            offset: offsets[&layer.blob.digest],
        };
        let stager = Stager::new(context, &self.live.lease, &settings, labels.clone());
        match stager.run(layers, origin).await {
            Ok(()) => Ok(PullPath::Staged),
            Err(error) => {
                let fallback = context.puller.paths.fallback_after(image, error)?;
                self.live.drop_unfinished_work().await;
                Ok(PullPath::Runtime(fallback))
            }
        }
    }

    /// Has containerd unpack the layers, one after another.
    async fn apply_all(
        &self,
        layers: &[Layer],
        labels: &ContainerdLabels,
    ) -> Result<(), PullError> {
        let progress = self.context.progress;
        progress.start(layers.iter().map(|layer| layer.blob.size).sum());

        let mut parent = None;
        for layer in layers {
            if self
                .live
                .lease
                .containerd
                .has_snapshot(&layer.chain_id)
                .await?
            {
                self.live.lease.hold_snapshot(&layer.chain_id).await?;
            } else {
                self.apply(layer, parent, labels).await?;
            }
            progress.add(layer.blob.size);
            parent = Some(&layer.chain_id);
        }
        Ok(())
    }

    async fn apply(
        &self,
        layer: &Layer,
        parent: Option<&str>,
        labels: &ContainerdLabels,
    ) -> Result<(), PullError> {
        let range = self.archive.locate_blob(&layer.blob)?;
        let data = self.archive.reader(range).map_err(ArchiveError::Io)?;
        let stored = self
            .live
            .lease
            .write_blob(&layer.blob, labels.clone(), data);
        stored.await.map_err(blame_archive)?;

        let snapshot = self.live.lease.prepare(parent).await?;
        let applied = self.live.lease.apply(&layer.blob, &snapshot).await;
        let diff_id = applied.map_err(blame_archive)?;
        if diff_id != layer.diff_id {
            return Err(ArchiveError::WrongDiffId(layer.blob.digest.clone()).into());
        }

        let no_labels = ContainerdLabels::new();
        let committed = self
            .live
            .lease
            .commit(&snapshot, &layer.chain_id, no_labels);
        Ok(committed.await?)
    }
}

/// With no network involved, a layer that containerd refuses will not get better on a retry.
fn blame_archive(error: RuntimeError) -> PullError {
    match error.reason() {
        Reason::ImagePullFailing => {
            PullError::new(Reason::ImageUnusable, format!("it may be damaged: {error}"))
        }
        _ => error.into(),
    }
}
