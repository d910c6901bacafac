//! PCI addresses, by which drivers, the kernel log and device plugins name a card.

/// A GPU's PCI address, parsed so that different spellings compare equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PciAddress {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    /// The PCI function, or 0 if none was written. Virtual GPUs can differ in nothing else.
    pub function: u32,
}

impl PciAddress {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
        Some(Self {
            domain: parts.next()??,
            bus: parts.next()??,
            device: parts.next()??,
            function: parts.next().flatten().unwrap_or(0),
        })
    }

    /// Whether two addresses are equal apart from the function, which the kernel log leaves out.
    pub(crate) fn is_same_device(self, other: Self) -> bool {
        Self { function: other.function, ..self } == other
    }

    /// The address as sysfs writes it, such as `0000:9b:00.0`.
    pub(crate) fn sysfs_name(self) -> String {
        let Self { domain, bus, device, function } = self;
        format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl std::fmt::Display for PciAddress {
    /// Writes the address as NVML does, such as `00000000:9B:00.0`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:08X}:{bus:02X}:{device:02X}.{function:X}")
    }
}
