//! Turns the kubelet's list of pods, and what the API server adds, into claims: which container
//! holds which GPU.

use std::collections::BTreeMap;

use super::api_server::PodFacts;
use super::dra::Slice;
use super::object_cache::Objects;
use super::pod_resources::{ClaimResource, Container, Pod};
use crate::owners::{CardId, Claim, DeviceId, Form, Holder, MAX_CLAIMS, Unresolved};

/// Whether a resource's name, such as `nvidia.com/gpu`, says that its devices are GPUs. The
/// vendor's domain is not enough, since these vendors' network cards have resources too.
///
/// A GPU is recognised by its device id, whatever its resource is called. The resource's name only
/// decides whether an id that fits no GPU is reported as a problem.
fn is_gpu_resource(resource: &str) -> bool {
    let (vendor, name) = resource.split_once('/').unwrap_or_default();
    match vendor {
        "nvidia.com" => name.starts_with("gpu") || name.starts_with("mig-"),
        "amd.com" => name.starts_with("gpu") || name.contains("px_nps"),
        "volcano.sh" => name.starts_with("vgpu"),
        _ => false,
    }
}

/// A device that a device plugin has given to a container.
struct PluginDevice {
    /// The device's id, as the plugin wrote it.
    id: String,
    /// The parsed id, or `None` if the id has no known form.
    parsed: Option<(DeviceId, Form)>,
    /// Whether the id or the resource's name shows that the device is a GPU.
    is_gpu: bool,
}

/// Lists a container's devices from device plugins that may be GPUs. Each device is listed once,
/// however many replicas or memory tokens of the device the container has.
fn plugin_devices(container: &Container) -> Vec<PluginDevice> {
    let mut found: Vec<PluginDevice> = Vec::new();
    for devices in &container.devices {
        let has_gpu_name = is_gpu_resource(&String::from_utf8_lossy(&devices.resource));
        for id in devices.ids.iter().map(|id| String::from_utf8_lossy(id)) {
            let is_gpu = has_gpu_name || id.starts_with("GPU-") || id.starts_with("MIG-");
            // Accept an id that names no particular card, such as `all`, only if the resource's
            // name or the id's prefix shows that the device is a GPU.
            let parsed = DeviceId::parse(&id).filter(|(device, _)| {
                is_gpu || !matches!(device.card, CardId::Only | CardId::Every)
            });
            if !is_gpu && parsed.is_none() {
                continue;
            }
            let is_same = |known: &PluginDevice| {
                known.parsed == parsed && (parsed.is_some() || known.id == id)
            };
            if found.len() <= MAX_CLAIMS && !found.iter().any(is_same) {
                found.push(PluginDevice { id: id.into(), parsed, is_gpu });
            }
        }
    }
    found
}

/// Lists a container's GPUs from DRA, each with the name of its ResourceClaim.
fn dra_gpus(container: &Container) -> impl Iterator<Item = (&str, &ClaimResource)> {
    container.claims.iter().flat_map(|claim| {
        let gpus = claim.devices.iter().filter(|device| device.is_gpu());
        gpus.map(|device| (claim.claim.as_str(), device))
    })
}

fn has_dra_gpus(pod: &Pod) -> bool {
    pod.containers.iter().flat_map(dra_gpus).next().is_some()
}

/// Names one device of one ResourceClaim.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DraKey {
    namespace: String,
    claim: String,
    device: String,
}

/// The GPU that each claimed DRA device was last found to be. A restarting kubelet deletes the
/// node's ResourceSlices for a while, although its pods keep their GPUs, and this cache bridges
/// that time.
pub(super) type DraCache = BTreeMap<DraKey, DeviceId>;

/// A pod that has devices which may be GPUs.
struct GpuPod<'a> {
    pod: &'a Pod,
    /// The devices from device plugins, for each of the pod's containers in order.
    plugin_devices: Vec<Vec<PluginDevice>>,
}

/// The pods in one of the kubelet's lists that have devices which may be GPUs.
pub(super) struct GpuPods<'a>(Vec<GpuPod<'a>>);

impl<'a> GpuPods<'a> {
    pub(super) fn of(pods: &'a [Pod]) -> Self {
        let mut gpu_pods = Vec::new();
        for pod in pods {
            let plugin_devices: Vec<_> = pod.containers.iter().map(plugin_devices).collect();
            if plugin_devices.iter().any(|devices| !devices.is_empty()) || has_dra_gpus(pod) {
                gpu_pods.push(GpuPod { pod, plugin_devices });
            }
        }
        Self(gpu_pods)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any device id is a token: an id that the HAMi or Volcano scheduler uses for a share
    /// of a GPU. A token may name another GPU than the pod really has, so the pod's annotations are
    /// needed.
    pub(super) fn has_tokens(&self) -> bool {
        let mut devices = self.0.iter().flat_map(|pod| pod.plugin_devices.iter().flatten());
        devices.any(|device| matches!(device.parsed, Some((_, Form::Token))))
    }

    /// Whether any pod has a GPU from DRA, so that the node's ResourceSlices are needed.
    pub(super) fn has_dra(&self) -> bool {
        self.0.iter().any(|gpu_pod| has_dra_gpus(gpu_pod.pod))
    }

    /// Returns the pods' distinct claims, and leaves in `dra_cache` only the devices still claimed.
    /// `facts` and `slices` are `None` if the API server was not asked or has not answered.
    ///
    /// Past [`MAX_CLAIMS`] the result is cut short, and is good only for its length.
    pub(super) fn claims(
        &self,
        facts: Option<&Objects<PodFacts>>,
        slices: Option<&[Slice]>,
        dra_cache: &mut DraCache,
    ) -> Vec<Claim> {
        let previous = std::mem::take(dra_cache);
        let mut claims = Vec::new();
        for GpuPod { pod, plugin_devices } in &self.0 {
            let facts = facts.and_then(|all| all.get(&(pod.namespace.clone(), pod.name.clone())));
            for (container, devices) in pod.containers.iter().zip(plugin_devices) {
                for device in devices {
                    let holder = holder(pod, &container.name, facts);
                    claims.extend(plugin_claims(device, &holder, &container.name, facts));
                }
                for (claim, device) in dra_gpus(container) {
                    let key = DraKey {
                        namespace: pod.namespace.clone(),
                        claim: claim.into(),
                        device: device.id(),
                    };
                    let gpu = match previous.get(&key) {
                        Some(gpu) => Ok(gpu.clone()),
                        None => device.identify(slices),
                    };
                    // Name the container only if it is the ResourceClaim's only user. The kubelet
                    // lists all of a claim's devices under each container that uses any of them, so
                    // with several users only the pod is known.
                    let container = if count_users(pod, claim) == 1 { &container.name } else { "" };
                    claims.push(Claim {
                        is_shared: !device.share_id.is_empty(),
                        ..Claim::new(holder(pod, container, facts), &key.device, gpu.clone())
                    });
                    if let Ok(gpu) = gpu {
                        dra_cache.insert(key, gpu);
                    }
                }
            }
            if claims.len() > MAX_CLAIMS {
                return claims;
            }
        }
        let mut distinct: Vec<Claim> = Vec::new();
        for claim in claims {
            if !distinct.contains(&claim) {
                distinct.push(claim);
            }
        }
        distinct
    }
}

/// Counts the containers of `pod` that use the ResourceClaim called `claim`.
fn count_users(pod: &Pod, claim: &str) -> usize {
    let uses = |container: &&Container| container.claims.iter().any(|used| used.claim == claim);
    pod.containers.iter().filter(uses).count()
}

/// Builds a holder's labels: the namespace, pod and container, each unless empty, and the pod's
/// labels that `pod_labels` selects.
fn holder(pod: &Pod, container: &str, facts: Option<&PodFacts>) -> Holder {
    let mut holder = Holder::new();
    let names = [("namespace", &*pod.namespace), ("pod", &pod.name), ("container", container)];
    for (label, value) in names {
        if !value.is_empty() {
            holder.insert(label.into(), value.into());
        }
    }
    if let Some(facts) = facts {
        holder.extend(facts.labels.clone());
    }
    holder
}

/// Returns the claims that one device-plugin id stands for. That is one claim, except for a token
/// of HAMi or Volcano, which stands for every GPU that the pod's annotation assigns to the
/// container.
fn plugin_claims(
    device: &PluginDevice,
    holder: &Holder,
    container: &str,
    facts: Option<&PodFacts>,
) -> Vec<Claim> {
    let claim =
        |id: &str, gpu| Claim { is_gpu: device.is_gpu, ..Claim::new(holder.clone(), id, gpu) };
    let shared_claim = |id: &str, gpu| Claim { is_shared: true, ..claim(id, gpu) };
    let Some((gpu, form)) = &device.parsed else {
        return vec![claim(&device.id, Err(Unresolved::UnknownForm))];
    };
    if *form == Form::Plain {
        return vec![claim(&device.id, Ok(gpu.clone()))];
    }
    if *form != Form::Token {
        return vec![shared_claim(&device.id, Ok(gpu.clone()))];
    }
    let Some(facts) = facts else {
        // The id is one of HAMi's or Volcano's, which need not name the real GPU. Without the pod's
        // annotations, the GPU is known only if the node has just one.
        let only_gpu = shared_claim(&device.id, Ok(DeviceId::whole(CardId::Only)));
        return vec![Claim { root_cause: Some(Unresolved::NeedsApiServer), ..only_gpu }];
    };
    let Some(assigned) = &facts.assigned_gpus else {
        // Neither HAMi nor Volcano scheduled the pod, so the GPU in the id is the real one.
        return vec![shared_claim(&device.id, Ok(gpu.clone()))];
    };
    let Some(uuids) = assigned.get(container).filter(|uuids| !uuids.is_empty()) else {
        return vec![shared_claim(&device.id, Err(Unresolved::Ambiguous))];
    };
    let claim_of_uuid = |uuid: &String| match DeviceId::parse(uuid) {
        // HAMi writes its own MIG instances as `GPU-<uuid>[<template>-<n>]`, which names no device.
        Some((gpu, _)) if !uuid.contains('[') => shared_claim(uuid, Ok(gpu)),
        _ => shared_claim(uuid, Err(Unresolved::UnknownForm)),
    };
    uuids.iter().map(claim_of_uuid).collect()
}
