//! The kubelet's pod-resources API, version 1: the fields of `List` that name devices.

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

#[derive(Message)]
pub(super) struct Container {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, repeated, tag = 2)]
    pub devices: Vec<Devices>,
    #[prost(message, repeated, tag = 5)]
    pub claims: Vec<DynamicResource>,
}

/// Slices of the reply, since a plugin that sells memory by the megabyte has a great many.
#[derive(Message)]
pub(super) struct Devices {
    #[prost(bytes = "bytes", tag = 1)]
    pub resource: Bytes,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    pub ids: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct DynamicResource {
    #[prost(string, tag = 2)]
    pub claim: String,
    #[prost(message, repeated, tag = 4)]
    pub devices: Vec<ClaimResource>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct ClaimResource {
    /// All that a kubelet before 1.31 gives.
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

/// Every pod of the node, with or without devices. The error says what to do.
pub(super) async fn list(socket: &Path, timeout: Duration) -> Result<Vec<Pod>, String> {
    let place = socket.display();
    let reply = tokio::time::timeout(timeout, grpc::call_socket(socket, LIST, &[])).await;
    match reply.map_err(|_| format!("the kubelet did not answer within {timeout:?}"))? {
        Ok(reply) => Reply::decode(reply)
            .map(|reply| reply.pods)
            .map_err(|error| format!("the reply from {place} is not a list of pods ({error})")),
        Err(CallError::Connect(error)) => {
            let advice = match error.kind() {
                std::io::ErrorKind::NotFound => {
                    "Set `socket`; in a pod, mount the kubelet's pod-resources directory"
                }
                std::io::ErrorKind::PermissionDenied => "Run as user 0",
                _ => "If the kubelet is running, mount the socket's directory and not the file",
            };
            Err(format!("cannot reach the kubelet at {place} ({error}). {advice}"))
        }
        Err(error) => Err(format!("the kubelet at {place} did not list its pods ({error})")),
    }
}
