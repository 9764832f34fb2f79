//! What a machine is, as opposed to how it is. Labels come from here, and the Node remembers it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    names::{label, nvidia},
    text,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Inventory {
    /// In Go's spelling. A capture from `nvidia-smi` has no architecture, CPUs or memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub architecture: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuda_version: Option<String>,
    /// In order of address.
    pub accelerators: Vec<Accelerator>,
    /// Addresses of NVIDIA cards that only drive a screen.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub display_cards: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub nvswitch: bool,
}

impl Inventory {
    /// The kind that names the node, where a machine has several.
    pub fn kind(&self) -> Option<Kind> {
        self.accelerators
            .iter()
            .map(|accelerator| accelerator.kind)
            .min()
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Accelerator> {
        self.accelerators
            .iter()
            .filter(move |accelerator| accelerator.kind == kind)
    }

    /// The GPUs that the host's NVIDIA driver should serve.
    pub fn driven(&self) -> impl Iterator<Item = &Accelerator> {
        self.of_kind(Kind::Nvidia).filter(|gpu| !gpu.passthrough)
    }

    /// The GPUs that the host's amdgpu driver should serve.
    pub fn driven_by_amdgpu(&self) -> impl Iterator<Item = &Accelerator> {
        self.of_kind(Kind::Amd).filter(|gpu| !gpu.passthrough)
    }

    /// Whether there are GPUs about which NVML has never said anything.
    pub fn awaits_nvml(&self) -> bool {
        self.driven().next().is_some() && self.driven().all(|gpu| gpu.model.is_none())
    }

    pub fn at(&self, address: &str) -> Option<&Accelerator> {
        self.accelerators
            .iter()
            .find(|accelerator| accelerator.address == address)
    }

    pub fn model_counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for model in self
            .accelerators
            .iter()
            .filter_map(|accelerator| accelerator.model.as_deref())
        {
            *counts.entry(model).or_default() += 1;
        }
        counts
    }

    /// "8 x NVIDIA H100 80GB HBM3".
    pub fn summary(&self) -> String {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        for accelerator in &self.accelerators {
            *counts.entry(accelerator.name()).or_default() += 1;
        }
        if counts.is_empty() {
            return "no accelerators".into();
        }
        text::join(
            counts
                .iter()
                .map(|(name, count)| format!("{count} x {name}")),
            ", ",
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Nvidia,
    Tpu,
    Amd,
    Gaudi,
    Neuron,
}

impl Kind {
    pub const ALL: [Self; 5] = [
        Self::Nvidia,
        Self::Tpu,
        Self::Amd,
        Self::Gaudi,
        Self::Neuron,
    ];

    pub fn is_any_offered_as(resource: &str) -> bool {
        Self::ALL.iter().any(|kind| kind.is_offered_as(resource))
    }

    pub fn label_value(self) -> &'static str {
        match self {
            Self::Nvidia => "nvidia",
            Self::Tpu => "tpu",
            Self::Amd => "amd",
            Self::Gaudi => "gaudi",
            Self::Neuron => "neuron",
        }
    }

    /// What its device plugin advertises.
    pub fn resource(self) -> &'static str {
        match self {
            Self::Nvidia => nvidia::GPU,
            Self::Tpu => "google.com/tpu",
            Self::Amd => "amd.com/gpu",
            Self::Gaudi => "habana.ai/gaudi",
            Self::Neuron => "aws.amazon.com/neuron",
        }
    }

    /// The key of the taint that steers ordinary pods away from a node of this kind.
    pub fn default_taint_key(self) -> &'static str {
        match self {
            Self::Tpu => label::TPU,
            _ => self.resource(),
        }
    }

    /// Whether a device plugin that advertises `resource` offers this kind of accelerator.
    ///
    /// Makers name shared, sliced and passed-through devices freely within their own domain, in
    /// which they also name their network cards.
    pub fn is_offered_as(self, resource: &str) -> bool {
        const NETWORK_CARDS: [&str; 9] = [
            "*hostdev*",
            "*sriov*",
            "*rdma*",
            "*roce*",
            "*mlnx*",
            "*infiniband*",
            "ib*",
            "nic*",
            "vnic*",
        ];
        // `match` asks this for each workload and node, and nearly always about the usual name.
        if resource == self.resource() {
            return true;
        }
        let prefix = match self {
            Self::Nvidia => nvidia::PREFIX,
            Self::Amd => "amd.com/",
            Self::Gaudi => "habana.ai/",
            Self::Tpu | Self::Neuron => self.resource(),
        };
        let Some(name) = resource.strip_prefix(prefix).map(str::to_ascii_lowercase) else {
            return false;
        };
        !NETWORK_CARDS
            .iter()
            .any(|pattern| text::matches_glob(pattern, &name))
    }

    /// The driver that offers it through Dynamic Resource Allocation.
    pub fn dra_driver(self) -> &'static str {
        match self {
            Self::Nvidia => "gpu.nvidia.com",
            Self::Tpu => "tpu.google.com",
            Self::Amd => "gpu.amd.com",
            Self::Gaudi => "gaudi.intel.com",
            Self::Neuron => "neuron.aws.com",
        }
    }

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Nvidia | Self::Amd)
    }
}

/// One GPU or chip. A fact is `None` until something has reported it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Accelerator {
    /// `domain:bus:device`, as the kernel log names a GPU.
    pub address: String,
    pub kind: Kind,
    /// `vendor:device`. Absent where there is no PCI entry, as under WSL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pci_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pci_class: Option<String>,
    /// Held by vfio for a virtual machine, so out of NVML's sight.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub passthrough: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// Its number in `nvidia-smi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u32>,
    /// The N of `/dev/nvidiaN`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor: Option<u32>,
    /// Of its MIG instances.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mig_uuids: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_number: Option<String>,
    /// The version of its VBIOS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firmware: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_capability: Option<(u32, u32)>,
    /// A capture's own word for the family, since it has no compute capability.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub family: Option<String>,
    /// Empty where the GPU is known to be in no clique.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clique: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<Mig>,
}

impl Accelerator {
    pub fn name(&self) -> &str {
        self.model
            .as_deref()
            .unwrap_or(if self.kind == Kind::Nvidia {
                "NVIDIA GPU"
            } else {
                "accelerator"
            })
    }

    /// What a person needs to find it, as in `GPU 3, GPU-5f1c…, serial 1652`.
    pub fn identity(&self) -> Vec<String> {
        let index = self.index.map(|index| format!("GPU {index}"));
        let serial = self
            .serial
            .as_ref()
            .map(|serial| format!("serial {serial}"));
        [index, self.uuid.clone(), serial]
            .into_iter()
            .flatten()
            .collect()
    }

    /// What another device of the same model would have in common with it.
    pub fn without_identity(self) -> Self {
        Self {
            uuid: None,
            index: None,
            minor: None,
            mig_uuids: Vec::new(),
            serial: None,
            firmware: None,
            ..self
        }
    }

    /// `None` unless MIG is on.
    pub fn slices(&self) -> Option<&[MigSlices]> {
        match &self.mig {
            Some(Mig::Enabled(slices)) => Some(slices),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mig {
    Unsupported,
    Disabled,
    Enabled(Vec<MigSlices>),
}

/// The slices of one profile on one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MigSlices {
    /// Such as `1g.10gb`.
    pub profile: String,
    pub count: usize,
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub gpu_slices: u32,
    pub compute_slices: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub optical_flow_engines: u32,
}
