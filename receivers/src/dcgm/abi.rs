//! DCGM's C structs, which are the same from 3.1 to 4.6 but for the health response. Each begins
//! with a word that holds its size and version, and DCGM refuses a wrong one.

/// Entity groups.
pub(super) const GPU: u32 = 1;
pub(super) const GPU_INSTANCE: u32 = 4;
pub(super) const COMPUTE_INSTANCE: u32 = 5;

pub(super) const MAX_DEVICES: usize = 32;
pub(super) const MAX_FIELDS_IN_GROUP: usize = 128;

/// A struct that DCGM fills in. All zeros is a valid value of it.
pub(super) trait Versioned: Sized {
    const VERSION: u32;
    const WORD: u32 = size_of::<Self>() as u32 | Self::VERSION << 24;
}

#[repr(C)]
pub(super) struct ConnectParams {
    pub version: u32,
    pub persist: u32,
    pub timeout_millis: u32,
    pub is_unix_socket: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Entity {
    pub group: u32,
    pub id: u32,
}

#[repr(C)]
pub(super) struct Value {
    pub version: u32,
    pub entity: Entity,
    pub field: u16,
    pub kind: u16,
    pub status: i32,
    pub unused: u32,
    pub micros: i64,
    pub bytes: [u8; 4096],
}

/// What a callback is given.
#[repr(C)]
pub(super) struct PastValue {
    pub version: u32,
    pub field: u16,
    pub kind: u16,
    pub status: i32,
    pub micros: i64,
    pub bytes: [u8; 4096],
}

#[repr(C)]
pub(super) struct Hierarchy {
    pub version: u32,
    pub count: u32,
    pub entries: [HierarchyEntry; 448],
}

#[repr(C)]
pub(super) struct HierarchyEntry {
    pub entity: Entity,
    pub parent: Entity,
    pub gpu_uuid: [u8; 128],
    pub gpu_index: u32,
    pub instance_id: u32,
    pub compute_instance_id: u32,
    pub profile_id: u32,
    pub slices: u32,
}

#[repr(C)]
pub(super) struct MetricGroups {
    pub version: u32,
    pub unused: u32,
    pub gpu: u32,
    pub count: u32,
    pub groups: [MetricGroup; 10],
}

#[repr(C)]
pub(super) struct MetricGroup {
    pub major: u16,
    pub minor: u16,
    pub count: u32,
    pub fields: [u16; 64],
}

/// DCGM 3 has room for 64 incidents, and DCGM 4 for 1,024.
#[repr(C)]
pub(super) struct Health<const ROOM: usize> {
    pub version: u32,
    pub overall: u32,
    pub count: u32,
    pub incidents: [Incident; ROOM],
}

#[repr(C)]
pub(super) struct Incident {
    pub system: u32,
    pub health: u32,
    pub message: [u8; 1024],
    pub code: u32,
    pub entity: Entity,
}

#[repr(C)]
pub(super) struct Peers {
    pub version: u32,
    pub count: u32,
    /// A GPU's id, and its status towards each GPU.
    pub gpus: [[u32; 1 + MAX_DEVICES]; MAX_DEVICES],
}

macro_rules! versions {
    ($($kind:ty: $version:literal, $word:literal;)*) => {$(
        impl Versioned for $kind {
            const VERSION: u32 = $version;
        }
        const _: () = assert!(<$kind>::WORD == $word);
    )*};
}

// The words are those that DCGM's headers give.
versions! {
    ConnectParams: 2, 0x0200_0010;
    Value: 2, 0x0200_1020;
    PastValue: 1, 0x0100_1018;
    Hierarchy: 2, 0x0201_1f08;
    MetricGroups: 3, 0x0300_0560;
    Health<64>: 4, 0x0401_050c;
    Health<1024>: 5, 0x0510_500c;
    Peers: 1, 0x0100_1088;
}
