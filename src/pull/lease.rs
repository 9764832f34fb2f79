//! Takes a lease for a pull's work in progress, and ends the leases of pulls that were killed.
//!
//! The daemon and a `pull` command may run at once, so a lease alone does not show that its pull is
//! dead. Each live pull therefore holds a shared `flock` on the runtime's image folder, which the
//! kernel drops when the process dies. Whoever gets that lock exclusively knows that every lease is
//! abandoned.
//!
//! What a pull of weights has finished is kept for the next one, unless the disk has filled up.

use std::{
    fs::{File, TryLockError},
    mem,
    time::Duration,
};

use super::{Fallback, Puller, context::PullContext, private::PrivateImage};
use crate::{
    hardware::system,
    model::{
        condition::Reason,
        image::{ImageName, ImageSource, PullError},
        names::record::{BOOT, EARLIER_TARGET, WEIGHTS},
    },
    runtime::{
        Containerd, Runtime, RuntimeError,
        containerd::{ContainerdLabels, Lease, LeaseKind, NewLease},
    },
};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);
const PULL_LIFETIME: Duration = Duration::from_hours(24);
/// This outlasts the longest backoff. An image that is no longer wanted then frees its layers.
const RETRY_LIFETIME: Duration = Duration::from_mins(15);
/// This outlasts a reboot too, and somebody who takes a while to run `pull` again.
const WEIGHTS_RETRY_LIFETIME: Duration = Duration::from_hours(1);

/// A lease whose pull is alive.
pub struct LiveLease {
    pub lease: Lease,
    /// `None` if the folder cannot be seen, and then no lease is ever taken for abandoned.
    _folder_lock: Option<File>,
}

impl LiveLease {
    pub async fn take(
        context: &PullContext<'_>,
        containerd: &Containerd,
        image: &str,
    ) -> Result<Self, RuntimeError> {
        Self::take_new(context, containerd, for_a_pull(image)).await
    }

    pub async fn take_for_weights(
        context: &PullContext<'_>,
        containerd: &Containerd,
        name: &ImageName,
    ) -> Result<Self, RuntimeError> {
        let name = name.to_string();
        let new = NewLease {
            labels: [(WEIGHTS.into(), "true".into())].into(),
            ..for_a_pull(&name)
        };
        Self::take_new(context, containerd, new).await
    }

    /// For a pull by the runtime whose records must not stay. This lease never expires by itself.
    pub async fn take_for_private_pull(
        context: &PullContext<'_>,
        containerd: &Containerd,
        name: &ImageName,
        earlier_target: Option<&str>,
    ) -> Result<Self, RuntimeError> {
        // containerd drops a label whose value is empty.
        let earlier_target = earlier_target.unwrap_or("none");
        let new = NewLease {
            kind: LeaseKind::Pull,
            image: &name.to_string(),
            lifetime: None,
            labels: [(EARLIER_TARGET.into(), earlier_target.into())].into(),
        };
        Self::take_new(context, containerd, new).await
    }

    async fn take_new(
        context: &PullContext<'_>,
        containerd: &Containerd,
        mut new: NewLease<'_>,
    ) -> Result<Self, RuntimeError> {
        if let Some(boot_id) = system::boot_id(context.puller.host()) {
            new.labels.insert(BOOT.into(), boot_id);
        }

        let folder = File::open(context.host.path(&context.runtime.image_folder)).ok();
        if let Some(folder) = &folder {
            while let Err(TryLockError::WouldBlock) = folder.try_lock_shared() {
                tokio::time::sleep(LOCK_POLL_INTERVAL).await;
            }
        }
        Ok(Self {
            lease: containerd.create_lease(new).await?,
            _folder_lock: folder,
        })
    }

    /// Frees the space of what is half-done, and keeps the layers and blobs that are finished.
    /// A failure costs only that space until the pull ends, so the pull goes on.
    pub async fn drop_unfinished_work(&mut self) {
        if let Err(error) = self.keep_only_finished_work().await {
            tracing::warn!("{}", PullError::from(error));
        }
    }

    async fn keep_only_finished_work(&mut self) -> Result<(), RuntimeError> {
        let finished = self.lease.finished_resources().await?;
        let new = NewLease {
            labels: self.lease.labels.clone(),
            ..for_a_pull(&self.lease.image)
        };
        let successor = self.lease.containerd.create_lease(new).await?;
        let earlier = mem::replace(&mut self.lease, successor);
        let held = self.lease.hold_all(&finished).await;
        earlier.end_and_collect().await?;
        held
    }

    /// Ends the lease. If the pull has failed and will be tried again, what it finished is kept.
    pub async fn hand_over<T>(
        self,
        context: &PullContext<'_>,
        outcome: Result<T, PullError>,
    ) -> Result<T, PullError> {
        let failure = outcome.as_ref().err();
        let handed_over = if failure.is_some_and(|error| self.is_worth_keeping(context, error)) {
            keep_for_retry(&self.lease).await
        } else {
            end_retries(&self.lease).await
        };
        if let Err(error) = handed_over {
            tracing::warn!("{}", PullError::from(error));
        }
        self.end_after(outcome).await
    }

    /// Whether a pull that has failed with `error` should leave its finished layers for the next try.
    fn is_worth_keeping(&self, context: &PullContext, error: &PullError) -> bool {
        let is_disk_full = error.reason == Reason::NotEnoughDisk;
        if !is_for_weights(&self.lease) {
            let has_next_try = context.puller.retries && !context.cancel.is_cancelled();
            return has_next_try && !is_disk_full;
        }

        // Weights that were refused before their first byte have not made the disk any fuller.
        let has_taken_no_room = context.progress.get().total == 0 && context.disk.admit(0).is_ok();
        !is_disk_full || has_taken_no_room
    }

    /// After a failure this waits until the space is free again, so that the next try can have it.
    pub async fn end_after<T, E>(self, outcome: Result<T, E>) -> Result<T, E> {
        let ended = if outcome.is_ok() {
            self.lease.end().await
        } else {
            self.lease.end_and_collect().await
        };
        // A lease that cannot be ended now is found abandoned later.
        if let Err(error) = ended {
            tracing::warn!("{}", PullError::from(error));
        }
        outcome
    }
}

fn for_a_pull(image: &str) -> NewLease<'_> {
    NewLease {
        kind: LeaseKind::Pull,
        image,
        lifetime: Some(PULL_LIFETIME),
        labels: ContainerdLabels::new(),
    }
}

fn is_for_weights(lease: &Lease) -> bool {
    lease.labels.contains_key(WEIGHTS)
}

/// Keeps the finished layers on `lease` for a while, so that the next try does not download them
/// again. That takes the place of what earlier tries have kept.
async fn keep_for_retry(lease: &Lease) -> Result<(), RuntimeError> {
    let earlier = retry_leases(&lease.containerd, &lease.image).await?;
    let finished = lease.finished_resources().await?;
    if finished.snapshots.is_empty() {
        return Ok(());
    }

    let lifetime = if is_for_weights(lease) {
        WEIGHTS_RETRY_LIFETIME
    } else {
        RETRY_LIFETIME
    };
    let new = NewLease {
        kind: LeaseKind::Retry,
        image: &lease.image,
        lifetime: Some(lifetime),
        labels: lease.labels.clone(),
    };
    let kept = lease.containerd.create_lease(new).await?;
    kept.hold_all(&finished).await?;
    for lease in earlier {
        lease.end().await?;
    }
    Ok(())
}

/// Lets go of what earlier tries of the same image have kept.
async fn end_retries(lease: &Lease) -> Result<(), RuntimeError> {
    for earlier in retry_leases(&lease.containerd, &lease.image).await? {
        earlier.end().await?;
    }
    Ok(())
}

async fn retry_leases(containerd: &Containerd, image: &str) -> Result<Vec<Lease>, RuntimeError> {
    let mut leases = containerd.agent_leases(LeaseKind::Retry).await?;
    leases.retain(|lease| lease.image == image);
    Ok(leases)
}

/// Keeps what earlier tries have finished of these weights for longer. During an outage each try
/// fails before it has a lease of its own.
pub async fn prolong_weights(runtime: &Runtime, source: &ImageSource) {
    let (Some(containerd), Some(name)) = (&runtime.containerd, source.name()) else {
        return;
    };
    let prolong = async {
        match &retry_leases(containerd, &name.to_string()).await?[..] {
            [lease] if is_for_weights(lease) => keep_for_retry(lease).await,
            _ => Ok(()),
        }
    };
    // The pull's own error has told of a runtime that does not answer.
    if let Err(error) = prolong.await {
        tracing::debug!("{}", PullError::from(error));
    }
}

/// Ends the leases of pulls that were killed, unless some pull is running now.
///
/// Their images are left to the runtime from then on, in case staging them killed the agent, unless
/// it was the whole machine that stopped. Weights are too large to start again, so they go on from
/// what is finished. A private image loses the records that its pull had yet to take back.
pub async fn end_abandoned(puller: &Puller, runtime: &Runtime) -> Result<(), RuntimeError> {
    let Some(containerd) = &runtime.containerd else {
        return Ok(());
    };
    let Ok(folder) = File::open(puller.image_folder(runtime)) else {
        return Ok(());
    };
    if folder.try_lock().is_err() {
        return Ok(());
    }

    let boot_id = system::boot_id(puller.host());
    for lease in containerd.agent_leases(LeaseKind::Pull).await? {
        tracing::debug!(image = lease.image, "ending an abandoned lease");
        if let Some(earlier_target) = lease.labels.get(EARLIER_TARGET)
            && let Ok(name) = lease.image.parse()
        {
            PrivateImage::replace_records(runtime, containerd, &name, Some(earlier_target)).await?;
        } else if is_for_weights(&lease) {
            keep_for_retry(&lease).await?;
        } else if !is_of_an_earlier_boot(&lease.labels, boot_id.as_ref()) {
            puller
                .paths
                .never_stage(&lease.image, Fallback::Interrupted);
        }
        lease.end_and_collect().await?;
    }
    Ok(())
}

fn is_of_an_earlier_boot(labels: &ContainerdLabels, boot_id: Option<&String>) -> bool {
    let boots = labels.get(BOOT).zip(boot_id);
    boots.is_some_and(|(then, now)| then != now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_of_an_earlier_boot_only_if_both_boots_are_known() {
        let [first, second] = ["first", "second"].map(String::from);
        let labels = ContainerdLabels::from([(BOOT.into(), first.clone())]);
        let unlabelled = ContainerdLabels::new();

        assert!(is_of_an_earlier_boot(&labels, Some(&second)));
        assert!(!is_of_an_earlier_boot(&labels, Some(&first)));
        assert!(!is_of_an_earlier_boot(&labels, None));
        assert!(!is_of_an_earlier_boot(&unlabelled, Some(&second)));
    }
}
