//! Parses the ids that device plugins and schedulers give to GPUs and their partitions.

use crate::devices::PciAddress;

/// The part of a device id that names a card.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CardId {
    Uuid(String),
    /// The minor number in `/dev/nvidia<minor>`, which can differ from the card's index.
    Minor(u32),
    Index(u32),
    Address(PciAddress),
    /// The machine's only NVIDIA GPU.
    Only,
    /// Every NVIDIA GPU of the machine.
    Every,
    /// Whichever card has the partition that the id names.
    Any,
}

/// The part of a device id that names a partition of a card.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PartId {
    Whole,
    /// The partition that has this name in [`Part::names`](crate::devices::Part::names).
    Named(String),
    /// The partition with this name if the card is partitioned, and otherwise the whole card.
    NamedIfSplit(String),
    /// A MIG GPU instance by id, and optionally just one of its compute instances.
    Instance(u32, Option<u32>),
    /// The card's only MIG instance with this profile.
    Profile(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DeviceId {
    pub card: CardId,
    pub part: PartId,
}

/// The form of a device id, which shows whether other holders can have the same device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Plain,
    /// One of several ids for a shared device, such as `GPU-…::3`.
    Replica,
    /// A token of HAMi or Volcano. These schedulers choose the GPU separately, so the GPU named in
    /// the token may not be the GPU that the holder got.
    Token,
}

/// Parses a number made only of digits. `str::parse` alone would accept a leading `+`.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// Splits a HAMi or Volcano token, `GPU-<36-character UUID>-<suffix>`, into the UUID and the
/// suffix.
fn split_token(id: &str) -> Option<(&str, &str)> {
    let (uuid, rest) = id.split_at_checked(40)?;
    let lengths = uuid.strip_prefix("GPU-")?.split('-').map(str::len);
    if !lengths.eq([8, 4, 4, 4, 12]) {
        return None;
    }
    Some((uuid, rest.strip_prefix('-')?))
}

impl DeviceId {
    pub(crate) fn whole(card: CardId) -> Self {
        Self { card, part: PartId::Whole }
    }

    pub(crate) fn parse(id: &str) -> Option<(Self, Form)> {
        if let Some((uuid, _)) = split_token(id) {
            return Some((Self::whole(CardId::Uuid(uuid.into())), Form::Token));
        }
        match id.rsplit_once("::").or_else(|| id.rsplit_once("/vgpu")) {
            Some((device, replica)) => {
                number(replica)?;
                Some((Self::plain(device)?, Form::Replica))
            }
            None => Some((Self::plain(id)?, Form::Plain)),
        }
    }

    fn plain(id: &str) -> Option<Self> {
        let (card, part) = match id.split('/').collect::<Vec<_>>()[..] {
            ["tegra"] => (CardId::Only, PartId::Whole),
            ["all"] => (CardId::Every, PartId::Whole),
            [_] if id.starts_with("GPU-") => (CardId::Uuid(id.into()), PartId::Whole),
            [_] if id.starts_with("MIG-") || id.starts_with("amdgpu_xcp") => {
                (CardId::Any, PartId::Named(id.into()))
            }
            [_] if id.split([':', '.']).map(str::len).eq([4, 2, 2, 1]) => {
                (CardId::Address(PciAddress::parse(id)?), PartId::NamedIfSplit(id.to_lowercase()))
            }
            [card] => (CardId::Minor(number(card.strip_prefix("nvidia")?)?), PartId::Whole),
            [card, instance] => (
                CardId::Minor(number(card.strip_prefix("nvidia")?)?),
                PartId::Instance(number(instance.strip_prefix("gi")?)?, None),
            ),
            [card, instance, compute] => (
                CardId::Uuid(card.strip_prefix("MIG-")?.into()),
                PartId::Instance(number(instance)?, Some(number(compute)?)),
            ),
            _ => return None,
        };
        Some(Self { card, part })
    }

    /// Parses dcgm-exporter's name for a job file: `<index>` or `<index>.<GPU instance>`.
    pub(crate) fn parse_index(name: &str) -> Option<Self> {
        let (index, part) = match name.split_once('.') {
            Some((index, instance)) => (index, PartId::Instance(number(instance)?, None)),
            None => (name, PartId::Whole),
        };
        Some(Self { card: CardId::Index(number(index)?), part })
    }
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Checks that a replica's id names the same device as the plain id, and that a printed index
    /// parses to the same device.
    pub fn device_id(bytes: &[u8]) -> bool {
        let id = String::from_utf8_lossy(bytes);
        let named = DeviceId::parse(&id);
        let indexed = DeviceId::parse_index(&id);
        if let Some((device, Form::Plain)) = &named {
            let replica = DeviceId::parse(&format!("{id}::7"));
            assert_eq!(replica, Some((device.clone(), Form::Replica)));
        }
        if let Some((DeviceId { card: CardId::Uuid(uuid), .. }, _)) = &named {
            assert!(id.contains(uuid));
        }
        if let Some(DeviceId { card: CardId::Index(index), part }) = &indexed {
            let name = match part {
                PartId::Instance(instance, _) => format!("{index}.{instance}"),
                _ => index.to_string(),
            };
            assert_eq!(DeviceId::parse_index(&name), indexed);
        }
        named.is_some() || indexed.is_some()
    }
}
