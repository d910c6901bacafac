//! PCI addresses, by which drivers, the kernel log and device plugins name one card.

/// A GPU's domain, bus and device, however they were written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PciAddress(pub [u32; 3]);

impl PciAddress {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
        Some(Self([parts.next()??, parts.next()??, parts.next()??]))
    }
}

impl std::fmt::Display for PciAddress {
    /// As NVML writes it.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [domain, bus, device] = self.0;
        write!(f, "{domain:08X}:{bus:02X}:{device:02X}.0")
    }
}
