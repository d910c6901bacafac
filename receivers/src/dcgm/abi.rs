//! DCGM's C structs, which are the same from 3.1 to 4.6 but for the health response. Each struct
//! begins with a word that holds its size and version, and DCGM refuses a wrong word.

// DCGM's entity groups, which are the kinds of device that a field can belong to.
pub(super) const GPU: u32 = 1;
pub(super) const GPU_INSTANCE: u32 = 4;
pub(super) const COMPUTE_INSTANCE: u32 = 5;

pub(super) const MAX_DEVICES: usize = 32;
pub(super) const MAX_FIELDS_IN_GROUP: usize = 128;

/// A struct that DCGM fills in. All zeros must be a valid value of the struct.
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

/// A sample from a field's history, as `dcgmGetValuesSince_v2` passes it to a callback.
#[repr(C)]
pub(super) struct HistoryValue {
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

/// The result of a health check. DCGM 3 has room for 64 incidents, and DCGM 4 for 1,024.
#[repr(C)]
pub(super) struct Health<const CAPACITY: usize> {
    pub version: u32,
    pub overall: u32,
    pub count: u32,
    pub incidents: [Incident; CAPACITY],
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
    /// One row for each GPU: the GPU's id, and then its peer-to-peer status towards each GPU.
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

// Checks each struct's size at compile time, against the version word in DCGM's headers.
versions! {
    ConnectParams: 2, 0x0200_0010;
    Value: 2, 0x0200_1020;
    HistoryValue: 1, 0x0100_1018;
    Hierarchy: 2, 0x0201_1f08;
    MetricGroups: 3, 0x0300_0560;
    Health<64>: 4, 0x0401_050c;
    Health<1024>: 5, 0x0510_500c;
    Peers: 1, 0x0100_1088;
}
