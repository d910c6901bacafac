//! From the kubelet's list to claims, with what the API server adds.

use std::collections::BTreeMap;

use super::api_server::PodFacts;
use super::dra::Slice;
use super::mirror::Objects;
use super::pod_resources::{ClaimResource, Container, Pod};
use crate::owners::{CardId, Claim, DeviceId, Form, Holder, MAX_CLAIMS, Unresolved};

/// Ids say what is a GPU, and names only whether one that cannot be read is a loss. These vendors'
/// network cards have resources too.
fn is_gpu_resource(resource: &str) -> bool {
    let (vendor, name) = resource.split_once('/').unwrap_or_default();
    match vendor {
        "nvidia.com" => name.starts_with("gpu") || name.starts_with("mig-"),
        "amd.com" => name.starts_with("gpu") || name.contains("px_nps"),
        "volcano.sh" => name.starts_with("vgpu"),
        _ => false,
    }
}

/// An id from a device plugin.
struct Given {
    id: String,
    device: Option<(DeviceId, Form)>,
    is_gpu: bool,
}

/// Each of a container's devices once, however many replicas or tokens of it there are.
fn given(container: &Container) -> Vec<Given> {
    let mut found: Vec<Given> = Vec::new();
    for devices in &container.devices {
        let is_named = is_gpu_resource(&String::from_utf8_lossy(&devices.resource));
        for id in devices.ids.iter().map(|id| String::from_utf8_lossy(id)) {
            let is_gpu = is_named || id.starts_with("GPU-") || id.starts_with("MIG-");
            let device = DeviceId::parse(&id).filter(|(device, _)| {
                is_gpu || !matches!(device.card, CardId::Only | CardId::Every)
            });
            let is_known =
                |known: &Given| known.device == device && (device.is_some() || known.id == id);
            if (is_gpu || device.is_some())
                && found.len() <= MAX_CLAIMS
                && !found.iter().any(is_known)
            {
                found.push(Given { id: id.into(), device, is_gpu });
            }
        }
    }
    found
}

fn claimed(container: &Container) -> impl Iterator<Item = (&str, &ClaimResource)> {
    let all = container.claims.iter().flat_map(|own| own.devices.iter().map(|d| (&*own.claim, d)));
    all.filter(|(_, device)| device.is_gpu())
}

/// The pods that have what may be GPUs.
pub(super) struct Holdings<'a>(Vec<(&'a Pod, Vec<Vec<Given>>)>);

/// What each claim's devices were last found to be, by namespace, claim and device. A kubelet that
/// restarts deletes the node's slices for a while, though its pods keep their GPUs.
pub(super) type Remembered = BTreeMap<[String; 3], DeviceId>;

impl<'a> Holdings<'a> {
    pub(super) fn of(pods: &'a [Pod]) -> Self {
        let all =
            pods.iter().map(|pod| (pod, pod.containers.iter().map(given).collect::<Vec<_>>()));
        let holds = |(pod, given): &(&Pod, Vec<Vec<Given>>)| {
            given.iter().any(|own| !own.is_empty())
                || pod.containers.iter().flat_map(claimed).next().is_some()
        };
        Self(all.filter(holds).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_tokens(&self) -> bool {
        let mut given = self.0.iter().flat_map(|(_, given)| given.iter().flatten());
        given.any(|given| matches!(given.device, Some((_, Form::Token))))
    }

    pub(super) fn has_dra(&self) -> bool {
        self.0.iter().flat_map(|(pod, _)| &pod.containers).flat_map(claimed).next().is_some()
    }

    pub(super) fn claims(
        &self,
        facts: Option<&Objects<PodFacts>>,
        slices: Option<&[Slice]>,
        remembered: &mut Remembered,
    ) -> Vec<Claim> {
        let (mut claims, before) = (Vec::new(), std::mem::take(remembered));
        for (pod, given) in &self.0 {
            let facts = facts.and_then(|all| all.get(&(pod.namespace.clone(), pod.name.clone())));
            let holder = |container: &str| -> Holder {
                let own =
                    [("namespace", &*pod.namespace), ("pod", &pod.name), ("container", container)];
                let own = own.into_iter().filter(|(_, value)| !value.is_empty());
                let chosen = facts.map(|facts| facts.labels.clone()).unwrap_or_default();
                own.map(|(key, value)| (key.into(), value.into())).chain(chosen).collect()
            };
            for (container, given) in pod.containers.iter().zip(given) {
                for given in given {
                    claims.extend(of_plugin(
                        given,
                        holder(&container.name),
                        &container.name,
                        facts,
                    ));
                }
                for (claim, device) in claimed(container) {
                    // Every container that uses a part of a claim is listed with all of it, so
                    // with several there is no telling which has what.
                    let uses = |own: &&Container| own.claims.iter().any(|own| own.claim == claim);
                    let is_alone = pod.containers.iter().filter(uses).count() == 1;
                    let key = [pod.namespace.clone(), claim.into(), device.id()];
                    let found =
                        before.get(&key).cloned().map_or_else(|| device.identify(slices), Ok);
                    let holder = holder(if is_alone { &container.name } else { "" });
                    let is_shared = !device.share_id.is_empty();
                    claims.push(Claim { is_shared, ..Claim::new(holder, &key[2], found.clone()) });
                    remembered.extend(found.map(|found| (key, found)));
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

fn of_plugin(
    given: &Given,
    holder: Holder,
    container: &str,
    facts: Option<&PodFacts>,
) -> Vec<Claim> {
    let claim = |id: &str, device, is_shared| Claim {
        is_shared,
        is_gpu: given.is_gpu,
        ..Claim::new(holder.clone(), id, device)
    };
    match (&given.device, facts.map(|facts| &facts.chosen)) {
        (None, _) => vec![claim(&given.id, Err(Unresolved::UnknownForm), false)],
        (Some((_, Form::Token)), None) => {
            let only = claim(&given.id, Ok(DeviceId::whole(CardId::Only)), true);
            vec![Claim { lack: Some(Unresolved::NeedsApiServer), ..only }]
        }
        (Some((_, Form::Token)), Some(Some(chosen))) => {
            // HAMi's own MIG instances are written `GPU-<uuid>[<template>-<n>]`.
            let device = |uuid: &String| {
                let found = DeviceId::parse(uuid).filter(|_| !uuid.contains('['));
                claim(uuid, found.map(|(device, _)| device).ok_or(Unresolved::UnknownForm), true)
            };
            match chosen.get(container).filter(|uuids| !uuids.is_empty()) {
                Some(uuids) => uuids.iter().map(device).collect(),
                None => vec![claim(&given.id, Err(Unresolved::Ambiguous), true)],
            }
        }
        (Some((device, form)), _) => {
            vec![claim(&given.id, Ok(device.clone()), *form != Form::Plain)]
        }
    }
}
