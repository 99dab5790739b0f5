//! The GPU back end. No other module depends on wgpu.
//!
//! Each step of a plan is lowered to [launches](shader::KernelLaunch): WGSL source and bindings as
//! plain data. A [`GpuProgram`] compiles them to pipelines and dispatches them in every run.

mod access;
mod adapter;
mod autotune;
mod conv;
mod launches;
mod operator_launches;
mod peak_flops;
mod program;
mod queue;
mod search_space;
mod shader;
#[cfg(any(test, feature = "testing"))]
mod shader_validation;
#[cfg(test)]
mod tests;
mod transfer;
mod unroll;
mod variants;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

pub use self::adapter::{AdapterInfo, list_adapters};
use self::autotune::AutotuneCache;
pub use self::peak_flops::measure_peak_flops;
pub use self::program::GpuProgram;
use self::shader::KernelLaunch;
#[cfg(any(test, feature = "testing"))]
pub(crate) use self::shader_validation::validate_shaders;
pub use self::transfer::{GpuBuffer, GpuPendingRead};
use crate::error::GpuError;
use crate::{Error, Result};

/// The size of the largest array element that a shader binds.
const MAX_ELEMENT_BYTES: usize = 16;

/// An open device, with its queue and caches.
pub struct Gpu {
    pub info: AdapterInfo,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// Set by wgpu's error callbacks. Without them, wgpu panics on an error.
    first_failure: Arc<OnceLock<GpuFailure>>,
    /// Compiled pipelines by WGSL source.
    pipeline_cache: Mutex<HashMap<String, wgpu::ComputePipeline>>,
    autotune_cache: AutotuneCache,
}

/// An asynchronous failure, after which the device is unusable.
enum GpuFailure {
    OutOfMemory,
    DeviceLost { driver_message: String },
    UncapturedError { driver_message: String },
}

impl Gpu {
    /// Opens the highest-ranked adapter whose name contains `name`, ignoring case.
    pub fn open_by_name(name: &str) -> Result<Self> {
        let (adapter, info) = adapter::find_adapter(name)?;
        Self::open_adapter(&adapter, info)
    }

    /// Opens the highest-ranked hardware adapter, skipping those that fail to open.
    pub fn open_hardware_adapter() -> Option<Self> {
        let mut hardware_adapters =
            adapter::enumerate_ranked_adapters().into_iter().filter(|(_, info)| info.is_hardware());
        hardware_adapters.find_map(|(adapter, info)| {
            Self::open_adapter(&adapter, info).inspect_err(|error| log::warn!("{error}")).ok()
        })
    }

    fn open_adapter(adapter: &wgpu::Adapter, info: AdapterInfo) -> Result<Self> {
        let mut required_features = adapter.features() & wgpu::Features::TIMESTAMP_QUERY;
        required_features.set(adapter::MATRIX_FEATURES, info.matrix_tile.is_some());
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: adapter.limits(),
            // SAFETY: the only experimental feature is cooperative matrices, and their kernels are
            // validated against the reference before use.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| {
                GpuError::OpenFailed { adapter: info.name.clone(), cause: error.into() }
            })?;
        let first_failure = record_first_failure(&device);
        let autotune_cache = AutotuneCache::load(&info);
        let pipeline_cache = Mutex::default();
        Ok(Self { info, device, queue, first_failure, pipeline_cache, autotune_cache })
    }

    /// Returns an error if the device has reported a failure.
    fn check_status(&self) -> Result<()> {
        let Some(failure) = self.first_failure.get() else { return Ok(()) };
        let adapter = self.info.name.clone();
        Err(Error::Gpu(match failure {
            GpuFailure::OutOfMemory => GpuError::OutOfMemory { adapter },
            GpuFailure::DeviceLost { driver_message } => {
                GpuError::DeviceLost { adapter, driver_message: driver_message.clone() }
            }
            GpuFailure::UncapturedError { driver_message } => {
                GpuError::CommandRejected { adapter, driver_message: driver_message.clone() }
            }
        }))
    }

    /// Returns the failure that the device has reported, which is the root cause of `error`, or
    /// `error` itself if there is none.
    fn find_root_cause(&self, error: GpuError) -> Error {
        // Polling runs the device-lost callback.
        let _ = self.device.poll(wgpu::PollType::Poll);
        self.check_status().err().unwrap_or(Error::Gpu(error))
    }

    /// Converts the error of a failed wgpu call, preferring its root cause.
    fn convert_error(&self, cause: impl std::error::Error + Send + Sync + 'static) -> Error {
        let adapter = self.info.name.clone();
        self.find_root_cause(GpuError::OperationFailed { adapter, cause: cause.into() })
    }

    fn create_buffer(&self, size_in_bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: size_in_bytes.next_multiple_of(MAX_ELEMENT_BYTES) as u64,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        })
    }

    /// Returns the cached pipeline for `launch`, compiling it on a cache miss. The device remains
    /// usable after a compilation error.
    fn get_or_create_pipeline(&self, launch: &KernelLaunch) -> Result<wgpu::ComputePipeline> {
        /// Bounds the memory of a long-running process, as each image size has its own shaders.
        const MAX_CACHED_PIPELINES: usize = 2048;
        let lock_cache = || self.pipeline_cache.lock().expect("pipeline cache is not poisoned");
        if let Some(pipeline) = lock_cache().get(&launch.source) {
            return Ok(pipeline.clone());
        }
        let error_scopes = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal]
            .map(|filter| self.device.push_error_scope(filter));
        let pipeline = self.create_pipeline(launch);
        let errors: Vec<_> =
            error_scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop())).collect();
        if let Some(error) = errors.into_iter().flatten().next() {
            return Err(self.find_root_cause(GpuError::CompilationFailed {
                adapter: self.info.name.clone(),
                kernel: launch.label.clone(),
                cause: error.into(),
            }));
        }
        let mut cache = lock_cache();
        if cache.len() == MAX_CACHED_PIPELINES {
            cache.clear();
        }
        cache.insert(launch.source.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn create_pipeline(&self, launch: &KernelLaunch) -> wgpu::ComputePipeline {
        let entries: Vec<_> = (0..)
            .zip(&launch.bindings)
            .map(|(index, binding)| wgpu::BindGroupLayoutEntry {
                binding: index,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only: !binding.is_writable },
                    has_dynamic_offset: false,
                    min_binding_size: wgpu::BufferSize::new(MAX_ELEMENT_BYTES as u64),
                },
                count: None,
            })
            .collect();
        let descriptor = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&self.device.create_bind_group_layout(&descriptor))],
            ..Default::default()
        });
        let source = wgpu::ShaderSource::Wgsl(launch.source.as_str().into());
        // SAFETY: every loop has a constant bound, and every index derives from the static shapes
        // that sized the buffers. Debug builds, which the tests use, keep the runtime checks.
        let module = unsafe {
            self.device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label: Some(&launch.label), source },
                wgpu::ShaderRuntimeChecks::all(cfg!(debug_assertions)),
            )
        };
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&launch.label),
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}

/// Installs the error callbacks of `device`, which store its first failure in the returned cell.
fn record_first_failure(device: &wgpu::Device) -> Arc<OnceLock<GpuFailure>> {
    let first_failure = Arc::new(OnceLock::new());
    let failure_cell = first_failure.clone();
    device.on_uncaptured_error(Arc::new(move |error| {
        failure_cell.get_or_init(|| match error {
            wgpu::Error::OutOfMemory { .. } => GpuFailure::OutOfMemory,
            error => GpuFailure::UncapturedError { driver_message: error.to_string() },
        });
    }));
    let failure_cell = first_failure.clone();
    device.set_device_lost_callback(move |reason, message| {
        let driver_message = format!("{reason:?} {message}").trim().to_owned();
        failure_cell.get_or_init(|| GpuFailure::DeviceLost { driver_message });
    });
    first_failure
}
