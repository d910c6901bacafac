//! A client of the kubelet's pod-resources API, version 1. Of the reply to `List`, only the fields
//! that name devices are decoded.

use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use gpupipe_net::http::grpc::{self, CallError};
use prost::Message;

const LIST: &str = "/v1.PodResourcesLister/List";

#[derive(Message)]
struct Reply {
    #[prost(message, repeated, tag = 1)]
    pods: Vec<Pod>,
}

#[derive(Message)]
pub(super) struct Pod {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub namespace: String,
    #[prost(message, repeated, tag = 3)]
    pub containers: Vec<Container>,
}

impl Pod {
    /// Whether any of the pod's containers has a device, from a device plugin or a DRA claim.
    pub(super) fn has_devices(&self) -> bool {
        let mut containers = self.containers.iter();
        containers.any(|container| !container.devices.is_empty() || !container.claims.is_empty())
    }
}

#[derive(Message)]
pub(super) struct Container {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, repeated, tag = 2)]
    pub devices: Vec<Devices>,
    #[prost(message, repeated, tag = 5)]
    pub claims: Vec<DynamicResource>,
}

/// A container's devices from one device plugin. The fields share the reply's buffer, because a
/// plugin that allocates GPU memory by the megabyte gives a container a great many ids.
#[derive(Message)]
pub(super) struct Devices {
    #[prost(bytes = "bytes", tag = 1)]
    pub resource: Bytes,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    pub ids: Vec<Bytes>,
}

/// One DRA claim of a container.
#[derive(Message)]
pub(super) struct DynamicResource {
    #[prost(string, tag = 2)]
    pub claim: String,
    #[prost(message, repeated, tag = 4)]
    pub devices: Vec<ClaimResource>,
}

/// One device of a DRA claim.
#[derive(Clone, PartialEq, Message)]
pub(super) struct ClaimResource {
    /// The device's Container Device Interface names. A kubelet before 1.31 fills no other field.
    #[prost(message, repeated, tag = 1)]
    pub cdi_devices: Vec<CdiDevice>,
    #[prost(string, tag = 2)]
    pub driver: String,
    #[prost(string, tag = 3)]
    pub pool: String,
    #[prost(string, tag = 4)]
    pub device: String,
    #[prost(string, tag = 5)]
    pub share_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct CdiDevice {
    #[prost(string, tag = 1)]
    pub name: String,
}

/// Asks the kubelet for every pod on the node, with or without devices. The error's text tells the
/// operator what to do.
pub(super) async fn list(socket: &Path, timeout: Duration) -> Result<Vec<Pod>, String> {
    let path = socket.display();
    let reply = tokio::time::timeout(timeout, grpc::call_socket(socket, LIST, &[])).await;
    match reply.map_err(|_| format!("the kubelet did not answer within {timeout:?}"))? {
        Ok(reply) => Reply::decode(reply)
            .map(|reply| reply.pods)
            .map_err(|error| format!("the reply from {path} is not a list of pods ({error})")),
        Err(CallError::Connect(error)) => {
            let advice = match error.kind() {
                std::io::ErrorKind::NotFound => {
                    "Set `socket`; in a pod, mount the kubelet's pod-resources directory"
                }
                std::io::ErrorKind::PermissionDenied => "Run as user 0",
                _ => "If the kubelet is running, mount the socket's directory and not the file",
            };
            Err(format!("cannot reach the kubelet at {path} ({error}). {advice}"))
        }
        Err(error) => Err(format!("the kubelet at {path} did not list its pods ({error})")),
    }
}
