//! The back ends that run graphs: any wgpu adapter, the native CPU path and the `f64` reference.

mod buffer;
mod cpu;
mod gpu;
mod program;
mod reference;
pub mod rows;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use crate::plan::VoxelRegion;
pub use buffer::{DeviceBuffer, PendingRead};
#[cfg(any(test, feature = "testing"))]
pub(crate) use gpu::validate_shaders;
pub use gpu::{AdapterInfo, list_adapters};
use pgdl_core::{ensure_memory, query_available_memory};
use program::Executor;
pub use program::{KernelTime, Program};
pub use reference::ReferenceExecutor;

use crate::graph::Graph;
use crate::plan::{self, ExecutionPlan};
use crate::{Error, Result};

/// The floating-point precision of a network's hidden layers.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    serde::Serialize,
    strum::EnumMessage,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// 32 bits throughout.
    F32,
    /// 16-bit features with 32-bit sums, images and weights, where the device has them.
    Mixed,
}

/// Which device to open. Parses from `auto`, `gpu`, `cpu`, `reference` or an adapter's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A hardware GPU if there is one, and otherwise the CPU.
    #[default]
    Auto,
    /// The preferred wgpu adapter, which may be a software adapter.
    Gpu,
    /// The native CPU path.
    Cpu,
    /// The `f64` reference.
    Reference,
    /// The preferred adapter whose name contains this string, ignoring case.
    Named(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "gpu" => Self::Gpu,
            "cpu" => Self::Cpu,
            "reference" => Self::Reference,
            _ => Self::Named(text.to_owned()),
        })
    }
}

#[derive(Clone)]
enum Backend {
    Reference,
    Cpu(cpu::Cpu),
    Gpu(Arc<gpu::Gpu>),
}

/// A device that runs graphs. Clones share one connection to the hardware.
#[derive(Clone)]
pub struct Device {
    backend: Backend,
    interrupt_flag: Arc<AtomicBool>,
}

/// The memory that a graph requires on a device.
#[derive(Clone, Copy, Debug)]
pub struct MemoryFootprint {
    /// The total size of all buffers.
    pub total_bytes: usize,
    /// Whether every buffer is within the device's maximum buffer size.
    pub is_within_limits: bool,
}

impl Device {
    fn new(backend: Backend) -> Self {
        Self { backend, interrupt_flag: Arc::default() }
    }

    /// Returns a clone on which jobs fail with [`Error::Interrupted`] soon after `interrupt_flag`
    /// is set.
    pub fn with_interrupt_flag(&self, interrupt_flag: Arc<AtomicBool>) -> Self {
        Self { backend: self.backend.clone(), interrupt_flag }
    }

    /// Returns the CPU device with the interrupt flag of this one.
    pub fn to_cpu(&self) -> Self {
        Self::cpu().with_interrupt_flag(self.interrupt_flag.clone())
    }

    /// Opens the device that `choice` selects.
    pub fn open(choice: &DeviceChoice) -> Result<Self> {
        let gpu = match choice {
            DeviceChoice::Cpu => return Ok(Self::cpu()),
            DeviceChoice::Reference => return Ok(Self::new(Backend::Reference)),
            DeviceChoice::Gpu => gpu::Gpu::open_by_name("")?,
            DeviceChoice::Named(name) => gpu::Gpu::open_by_name(name)?,
            DeviceChoice::Auto => match gpu::Gpu::open_hardware_adapter() {
                Some(gpu) => gpu,
                None => return Ok(Self::cpu()),
            },
        };
        Ok(Self::new(Backend::Gpu(Arc::new(gpu))))
    }

    /// Returns the native CPU device, which runs on the current rayon thread pool.
    pub fn cpu() -> Self {
        Self::new(Backend::Cpu(cpu::Cpu::detect_features()))
    }

    /// Lists a CPU device for each SIMD level that this processor supports.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn list_cpu_simd_levels() -> Vec<Self> {
        cpu::Cpu::list_supported_levels().into_iter().map(Backend::Cpu).map(Self::new).collect()
    }

    /// Returns a human-readable name.
    pub fn name(&self) -> String {
        match &self.backend {
            Backend::Reference => "reference (f64)".into(),
            Backend::Cpu(cpu) => cpu.format_name(),
            Backend::Gpu(gpu) => gpu.info.name.clone(),
        }
    }

    /// Returns `requested` if the device supports it, and otherwise [`Precision::F32`].
    pub fn resolve_precision(&self, requested: Precision) -> Precision {
        let supports_mixed = match &self.backend {
            Backend::Reference => false,
            Backend::Cpu(cpu) => cpu.has_bf16(),
            Backend::Gpu(gpu) => gpu.info.matrix_tile.is_some(),
        };
        if supports_mixed { requested } else { Precision::F32 }
    }

    /// Selects mixed precision if the hardware accelerates it. A software adapter only emulates it.
    pub fn select_fastest_precision(&self) -> Precision {
        let is_emulated = self.adapter_info().is_some_and(|adapter| !adapter.is_hardware());
        self.resolve_precision(if is_emulated { Precision::F32 } else { Precision::Mixed })
    }

    /// Fuses the nodes of `graph`, allocates its buffers and prepares its kernels.
    pub fn compile(&self, graph: &Graph, precision: Precision) -> Result<Program> {
        let precision = self.resolve_precision(precision);
        let plan = self.build_plan(graph, precision);
        let mut program = match &self.backend {
            Backend::Reference => {
                ensure_memory(self.compute_memory_footprint(graph, precision).total_bytes)?;
                Program::new(plan, &self.interrupt_flag, |_| Ok(ReferenceExecutor::new(graph)))
            }
            Backend::Cpu(cpu) => Program::new(plan, &self.interrupt_flag, |plan| {
                cpu::CpuProgram::new(*cpu, plan, precision)
            }),
            Backend::Gpu(gpu) => Program::new(plan, &self.interrupt_flag, |plan| {
                gpu::GpuProgram::with_tuned_variants(gpu, plan, precision)
            }),
        }?;
        for (tensor, values) in &graph.constants {
            program.write(*tensor, values)?;
        }
        Ok(program)
    }

    /// Returns the properties of the wgpu adapter, or `None` for the other back ends.
    pub fn adapter_info(&self) -> Option<&AdapterInfo> {
        if let Backend::Gpu(gpu) = &self.backend { Some(&gpu.info) } else { None }
    }

    /// Compiles `graph` with the untuned forward convolution shader, as a benchmark baseline.
    pub fn compile_plain_wgsl(&self, graph: &Graph) -> Result<Program> {
        let Backend::Gpu(gpu) = &self.backend else {
            return Err(Error::GpuRequired { device_name: self.name() });
        };
        Program::new(self.build_plan(graph, Precision::F32), &self.interrupt_flag, |plan| {
            gpu::GpuProgram::with_baseline_variant(gpu, plan)
        })
    }

    /// Computes the memory that [`Device::compile`] would allocate.
    pub fn compute_memory_footprint(&self, graph: &Graph, precision: Precision) -> MemoryFootprint {
        let plan = self.build_plan(graph, self.resolve_precision(precision));
        let (total_bytes, max_buffer_bytes) = match &self.backend {
            Backend::Reference => (
                graph.nodes.iter().map(|node| 8 * node.tensor.shape().element_count()).sum(),
                usize::MAX,
            ),
            Backend::Cpu(_) => (plan.total_bytes(), usize::MAX),
            Backend::Gpu(gpu) => (plan.total_bytes(), gpu.info.max_buffer_bytes),
        };
        MemoryFootprint {
            total_bytes,
            is_within_limits: plan.buffer_bytes.iter().all(|&size| size <= max_buffer_bytes),
        }
    }

    /// Measures the peak floating-point operations per second with a multiply-add loop. Returns
    /// `None` for the reference.
    pub fn measure_peak_flops(&self, precision: Precision) -> Result<Option<f64>> {
        let is_mixed = self.resolve_precision(precision) == Precision::Mixed;
        match &self.backend {
            Backend::Reference => Ok(None),
            Backend::Cpu(cpu) => Ok(Some(cpu.measure_peak_flops(is_mixed))),
            Backend::Gpu(gpu) => gpu::measure_peak_flops(gpu, is_mixed).map(Some),
        }
    }

    /// Computes the default memory budget of a tiled job, in bytes.
    pub fn compute_default_memory_budget(&self) -> usize {
        const GIB: usize = 1 << 30;
        match &self.backend {
            // wgpu cannot query the size of device memory; nearly all discrete GPUs have at least 4
            // GiB.
            Backend::Gpu(gpu) if gpu.info.kind == "discrete" => 2 * GIB,
            _ => GIB.min(query_available_memory() / 2),
        }
    }

    fn build_plan(&self, graph: &Graph, precision: Precision) -> ExecutionPlan {
        let uses_half_features = precision == Precision::Mixed;
        // The GPU's 32-bit kernels read each input element many times, directly from memory.
        let fuses_conv_inputs = uses_half_features || matches!(self.backend, Backend::Cpu(_));
        ExecutionPlan::new(graph, plan::PlanOptions { uses_half_features, fuses_conv_inputs })
    }
}
