//! Stages an image whose manifest the agent has read, and has it recorded or held privately.

use super::{
    Fetch,
    direct::{DirectAccess, Found},
    weights::has_peer_to_peer_mirror,
};
use crate::{
    model::{image::PullError, oci::Layer},
    pull::{
        Fallback, PullPath,
        lease::{self, LiveLease},
        private::{ImageDigests, PrivateImage},
        stage::{self, LayerOrigin, StageError, Stager},
    },
    registry::{Blob, manifest::ResolvedImage},
    runtime::{RuntimeError, containerd::Lease},
};

enum Staging {
    Done,
    /// There is so little to download that the runtime is as quick.
    NotWorthIt,
}

impl Fetch<'_> {
    /// The lease lasts until a record or another lease keeps the image.
    pub(super) async fn bring_image(
        &self,
        access: &DirectAccess<'_>,
        found: &Found<ResolvedImage>,
    ) -> Result<PullPath, PullError> {
        let mut live = match self.take_lease(access).await {
            Ok(live) => live,
            Err(error) => {
                let fallback = self.fallback_after(error.into())?;
                return self.leave_to_runtime(fallback).await;
            }
        };
        let outcome = self.unpack_and_record(access, found, &mut live).await;
        live.hand_over(self.context, outcome).await
    }

    async fn take_lease(&self, access: &DirectAccess<'_>) -> Result<LiveLease, RuntimeError> {
        lease::end_abandoned(self.context.puller, self.context.runtime).await?;
        if self.context.is_for_weights() {
            LiveLease::take_for_weights(self.context, access.containerd, self.name).await
        } else {
            LiveLease::take(self.context, access.containerd, &self.name.to_string()).await
        }
    }

    async fn unpack_and_record(
        &self,
        access: &DirectAccess<'_>,
        found: &Found<ResolvedImage>,
        live: &mut LiveLease,
    ) -> Result<PullPath, PullError> {
        match self.stage(access, found, &live.lease).await {
            Ok(Staging::Done) => {
                self.record(found, &live.lease).await?;
                Ok(PullPath::Staged)
            }
            Ok(Staging::NotWorthIt) => self.leave_to_runtime(Fallback::Small).await,
            Err(error) => {
                let fallback = self.fallback_after(error)?;
                live.drop_unfinished_work().await;
                self.leave_to_runtime(fallback).await
            }
        }
    }

    async fn stage(
        &self,
        access: &DirectAccess<'_>,
        found: &Found<ResolvedImage>,
        lease: &Lease,
    ) -> Result<Staging, StageError> {
        let context = self.context;
        let layers = &found.content.layers;
        let download_size = stage::missing_bytes(access.containerd, layers).await?;
        let holds_weights = context.is_for_weights();
        let keeps_blobs = self.keeps_blobs(access);
        self.check_room(download_size, keeps_blobs)?;

        let source = stage::source_label(self.name);
        stage::store_documents(lease, &found.content, &source).await?;

        // The runtime would give a private image a record, if only for a moment.
        let is_for_the_agent = found.sign_in.makes_private || self.is_foreign(&found.content);
        if download_size < context.settings.stage_from() && !is_for_the_agent {
            return Ok(Staging::NotWorthIt);
        }
        tracing::debug!("staging the layers: the agent unpacks them itself");
        let origin =
            |layer: &Layer| LayerOrigin::Registry(Blob::new(found.repository.clone(), &layer.blob));
        let mut stager = Stager::new(context, lease, &access.settings, source);
        if holds_weights {
            stager = stager.for_weights();
        }
        if holds_weights && keeps_blobs {
            tracing::info!(
                "the weights are stored twice, since a mirror on this node serves their blobs"
            );
        }
        if !keeps_blobs {
            stager = stager.discarding_blobs();
        }
        match stager.run(layers, origin).await {
            Ok(()) => Ok(Staging::Done),
            // The runtime would store the rest twice. A client that has finished a layer evidently
            // works, so its next try goes on from there.
            Err(StageError::Registry(error))
                if holds_weights
                    && stage::missing_bytes(access.containerd, layers).await? < download_size =>
            {
                Err(PullError::from(error).into())
            }
            Err(error) => Err(error),
        }
    }

    /// Weights would take twice their size, so their blobs are kept only for a mirror to serve.
    fn keeps_blobs(&self, access: &DirectAccess) -> bool {
        access.settings.keeps_blobs
            && (!self.context.is_for_weights()
                || has_peer_to_peer_mirror(self.name, &access.endpoints))
    }

    /// Fails if the layers cannot fit on the disk. For weights it also reserves the room.
    fn check_room(&self, download_size: u64, keeps_blobs: bool) -> Result<(), PullError> {
        if download_size == 0 {
            return Ok(());
        }
        // The unpacked size is not known yet, but it is at least the compressed size.
        let copies = if keeps_blobs { 2 } else { 1 };
        let least_size = download_size.saturating_mul(copies);
        if self.context.is_for_weights() {
            self.context.reserve_room(least_size)
        } else {
            Ok(self.context.disk.admit(least_size)?)
        }
    }

    /// Makes the staged layers outlast the pull's lease.
    async fn record(&self, found: &Found<ResolvedImage>, lease: &Lease) -> Result<(), PullError> {
        if found.sign_in.makes_private {
            Ok(self.hold_privately(found, lease).await?)
        } else if self.is_foreign(&found.content) {
            self.record_foreign(&found.content, lease).await
        } else {
            // The runtime finds every layer unpacked, and only writes the records.
            self.pull_by_runtime().await
        }
    }

    async fn hold_privately(
        &self,
        found: &Found<ResolvedImage>,
        lease: &Lease,
    ) -> Result<(), RuntimeError> {
        let digests = ImageDigests {
            id: &found.content.config.blob.digest,
            target: &found.content.manifests[0].blob.digest,
        };
        let resources = lease.finished_resources().await?;
        PrivateImage::create(&lease.containerd, self.name, digests, resources).await
    }

    fn fallback_after(&self, error: StageError) -> Result<Fallback, PullError> {
        let paths = &self.context.puller.paths;
        paths.fallback_after(&self.name.to_string(), error)
    }
}
