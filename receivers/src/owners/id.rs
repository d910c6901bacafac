//! The names that device plugins and schedulers give to GPUs and their parts.

use crate::devices::PciAddress;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CardId {
    Uuid(String),
    /// Of `/dev/nvidia<minor>`, which need not be its index.
    Minor(u32),
    Index(u32),
    Address(PciAddress),
    /// The machine's one NVIDIA GPU.
    Only,
    /// All of NVIDIA's.
    Every,
    /// Whichever has the part.
    Any,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PartId {
    Whole,
    /// One of [`Part::names`](crate::devices::Part::names).
    Named(String),
    /// That part if the card is partitioned, and otherwise the card.
    NamedIfSplit(String),
    /// A GPU instance, or just one of its compute instances.
    Instance(u32, Option<u32>),
    /// The card's one instance of this profile.
    Profile(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DeviceId {
    pub card: CardId,
    pub part: PartId,
}

/// What an id says about other holders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Plain,
    /// One of several tokens for the device that it names.
    Replica,
    /// One of HAMi's or Volcano's tokens. Their schedulers choose the GPU, so it may name another.
    Token,
}

/// `parse` alone would take a sign.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// `GPU-` and 36 characters, and what follows them after a hyphen.
fn split_token(id: &str) -> Option<(&str, &str)> {
    let (uuid, rest) = id.split_at_checked(40)?;
    let lengths = uuid.strip_prefix("GPU-")?.split('-').map(str::len);
    Some((uuid, rest.strip_prefix('-')?)).filter(|_| lengths.eq([8, 4, 4, 4, 12]))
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
                number(replica).and(Self::plain(device)).zip(Some(Form::Replica))
            }
            None => Self::plain(id).zip(Some(Form::Plain)),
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

    /// dcgm-exporter's name for a job file: `<index>` or `<index>.<GPU instance>`.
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
    /// A replica names the device that its plain id does, and an index reads back.
    pub fn device_id(bytes: &[u8]) -> bool {
        let id = String::from_utf8_lossy(bytes);
        let (named, indexed) = (DeviceId::parse(&id), DeviceId::parse_index(&id));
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
