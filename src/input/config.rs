//! Reads the config, and the workloads that its pools name.

use std::{collections::BTreeMap, path::Path};

use super::{
    InputError, Source, documents,
    values::Values,
    workload::{Admission, Manifests},
};
use crate::{
    config::{Config, Pool, WorkloadEntry},
    model::image::ImageName,
};

pub fn read(path: &Path) -> Result<Config, InputError> {
    parse(
        &Source::read(path, Source::LIMIT)?,
        path.parent().unwrap_or(Path::new("")),
    )
}

/// `source` is a config, or the chart's values. Workloads given as paths are looked for in `folder`.
pub fn parse(source: &Source, folder: &Path) -> Result<Config, InputError> {
    let (values, prefix) = match Values::read(source)? {
        Some(values) => (values, "config."),
        None => {
            let values = Values {
                config: documents::single(source, "a config")?,
                ..Values::default()
            };
            (values, "")
        }
    };
    let mut config = values.config;
    config.node_selector = values.node_selector;
    config
        .check()
        .map_err(|cause| source.error(format!("{prefix}{cause}")))?;
    for warning in config.warnings() {
        tracing::warn!("{}", source.error(warning));
    }

    let reader = WorkloadReader {
        folder,
        given: &values.workloads,
        admission: Admission {
            extended_resource_toleration: config.extended_resource_toleration,
        },
    };
    for (index, pool) in config.pools.iter_mut().enumerate() {
        if !pool.workloads.is_empty() {
            let place = format!("{}: {prefix}pools[{index}].workloads", source.name);
            reader.read_into(pool, &place)?;
        }
    }
    Ok(config)
}

struct WorkloadReader<'a> {
    folder: &'a Path,
    /// The manifests that a values file holds, which go before files of the same name.
    given: &'a BTreeMap<String, String>,
    admission: Admission,
}

impl WorkloadReader<'_> {
    fn read_into(&self, pool: &mut Pool, place: &str) -> Result<(), InputError> {
        let mut manifests = Manifests::default();
        for (index, entry) in pool.workloads.iter().enumerate() {
            let place = format!("{place}[{index}]");
            match entry {
                WorkloadEntry::File(path) => self
                    .add_file(&mut manifests, path)
                    .map_err(|error| InputError::new(&place, error))?,
                WorkloadEntry::Inline(manifest) => {
                    manifests.add_object(&place, manifest.clone())?
                }
            }
        }

        let runtime_images = manifests.images_of_lone_runtimes(&self.admission);
        if runtime_images.is_empty() {
            pool.pods = manifests.pods(&self.admission)?;
        }
        for image in runtime_images {
            pool.images.push(
                image
                    .parse()
                    .map_err(|cause| InputError::new(place, cause))?,
            );
        }
        pool.catalog = manifests.catalog;
        for pod in &pool.pods {
            for image in pod.images.iter().chain(&pod.mounted_images) {
                if let Err(cause) = image.parse::<ImageName>() {
                    return Err(InputError::new(place, format!("{}: {cause}", pod.workload)));
                }
            }
        }
        Ok(())
    }

    fn add_file(&self, manifests: &mut Manifests, path: &Path) -> Result<(), InputError> {
        let name = path.strip_prefix(".").unwrap_or(path).to_string_lossy();
        let path = self.folder.join(path);
        match self.given.get(&*name) {
            Some(text) => manifests.add_source(&Source::new(&name, text.clone())),
            None if matches!(path.try_exists(), Ok(false)) => Err(InputError::new(
                path.display(),
                "No such file or directory; put it beside the config, or give it in the chart's `workloads`",
            )),
            None => manifests.add_path(&path),
        }
    }
}
