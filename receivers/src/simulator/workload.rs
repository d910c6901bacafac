//! The simulated tenants, and the workloads that their pods run.

use fastrand::Rng;

/// A device's utilisation. Each field is a ratio from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Activity {
    pub kernel: f64,
    pub sm: f64,
    pub tensor: f64,
    pub dram: f64,
    pub memory: f64,
}

impl Activity {
    /// Adds the activity of a pod or MIG instance that has `share` of the device.
    pub(super) fn add(&mut self, other: Self, share: f64) {
        let add = |total: &mut f64, part: f64| *total = (*total + part * share).min(1.0);
        add(&mut self.kernel, other.kernel);
        add(&mut self.sm, other.sm);
        add(&mut self.tensor, other.tensor);
        add(&mut self.dram, other.dram);
        add(&mut self.memory, other.memory);
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Workload {
    Training,
    /// Token generation: the memory bus is full while the tensor cores mostly wait.
    Inference,
    /// A pod that holds GPU memory and runs nothing.
    Idle,
    /// A pod that runs one small kernel all the time, so that "utilisation" reads 100%.
    Spinning,
}

impl Workload {
    /// The workload's container name, which is also the prefix of its pods' names.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Training => "trainer",
            Self::Inference => "llm-server",
            Self::Idle => "notebook",
            Self::Spinning => "data-loader",
        }
    }

    pub(super) fn activity(self, rng: &mut Rng) -> Activity {
        let [kernel, sm, tensor, dram, memory] = match self {
            Self::Training => [1.0, 0.93, 0.66, 0.55, 0.92],
            Self::Inference => [0.98, 0.62, 0.09, 0.93, 0.88],
            Self::Idle => [0.0, 0.0, 0.0, 0.0, 0.21],
            Self::Spinning => [1.0, 0.012, 0.0, 0.004, 0.05],
        };
        let noise = 1.0 - 0.07 * rng.f64();
        Activity { kernel, sm: sm * noise, tensor: tensor * noise, dram: dram * noise, memory }
    }
}

/// Each tenant's namespace, and the workloads from which its pods are drawn.
pub(super) const TENANTS: [(&str, [Workload; 4]); 4] = {
    use Workload::*;
    [
        ("research", [Training, Training, Training, Idle]),
        ("serving", [Inference, Inference, Inference, Inference]),
        ("sandbox", [Idle, Idle, Idle, Training]),
        ("batch", [Spinning, Spinning, Training, Inference]),
    ]
};

/// Draws a new pod's namespace and workload.
pub(super) fn draw(rng: &mut Rng) -> (&'static str, Workload) {
    let (namespace, workloads) = TENANTS[rng.u8(..TENANTS.len() as u8) as usize];
    (namespace, workloads[rng.u8(..workloads.len() as u8) as usize])
}
