//! Runs a denoising network over a frame whose noise is white, with a known sigma.

use pgdl_core::ensure;
use rayon::prelude::*;

use super::input_mapping::InputMapping;
use super::model_choice::ModelChoice;
use super::program_cache::{ProgramCache, ProgramKey};
use super::runner::CorrectionRunner;
use super::slice_layout::{MIN_VOLUME_EXTENT, SliceLayout, find_stack_axis};
use crate::error::DenoiseError;
use crate::nn::Model;
use crate::{Device, Precision, Result};

/// Beyond this many sigmas from the mean, 16-bit rounding error is significant relative to the
/// noise.
pub const MAX_MIXED_CONTRAST: f64 = 100.0;

/// A frame with white noise of constant sigma, and no invalid voxels.
#[derive(Clone, Copy)]
pub struct NetworkInput<'a> {
    pub values: &'a [f32],
    pub mean: f64,
    pub sigma: f64,
    /// Whether the contrast exceeds the network's input range. See [`InputMapping`].
    pub uses_range_folding: bool,
    /// Whether the contrast is too high for mixed precision.
    pub needs_f32: bool,
    /// The size of the caller's own buffers, which reduces the default memory budget.
    pub reserved_bytes: usize,
}

/// Returns the `requested` precision if there is one, or else the fastest that is accurate enough.
pub fn select_precision(
    device: &Device,
    requested: Option<Precision>,
    needs_f32: bool,
) -> Precision {
    let default = if needs_f32 { Precision::F32 } else { device.select_fastest_precision() };
    device.resolve_precision(requested.unwrap_or(default))
}

/// Returns `requested_bytes`, or else the default budget of `device` less `reserved_bytes`, but
/// at least a quarter of it.
fn compute_memory_budget(
    device: &Device,
    requested_bytes: Option<usize>,
    reserved_bytes: usize,
) -> usize {
    requested_bytes.unwrap_or_else(|| {
        let default_bytes = device.compute_default_memory_budget();
        default_bytes - reserved_bytes.min(3 * default_bytes / 4)
    })
}

/// The network shared by denoising and chunked denoising.
pub struct WhiteNoiseDenoiser {
    device: Device,
    model: ModelChoice,
    pub precision: Option<Precision>,
    memory_budget_bytes: Option<usize>,
    /// The 2D and the 3D program, which a volume of thick slices uses alternately.
    runners: [ProgramCache<CorrectionRunner>; 2],
}

impl WhiteNoiseDenoiser {
    pub fn new(
        device: &Device,
        model: ModelChoice,
        precision: Option<Precision>,
        memory_budget_bytes: Option<usize>,
    ) -> Self {
        Self {
            device: device.clone(),
            model,
            precision,
            memory_budget_bytes,
            runners: Default::default(),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn get_memory_budget_bytes(&self, reserved_bytes: usize) -> usize {
        compute_memory_budget(&self.device, self.memory_budget_bytes, reserved_bytes)
    }

    pub fn release_program_larger_than(&mut self, max_bytes: usize) {
        for cache in &mut self.runners {
            cache.release_if(|runner| runner.get_size_bytes() > max_bytes);
        }
    }

    pub fn select_model(&self, layout: SliceLayout) -> Result<&Model> {
        select_denoising_model(&self.model, layout)
    }

    /// Lists the layouts whose corrections are blended, each with its weight.
    pub fn list_weighted_layouts(&self, layout: SliceLayout) -> Vec<(SliceLayout, f64)> {
        let is_built_in_pair = self.model.get_custom_denoiser().is_none();
        if is_built_in_pair { layout.list_weighted_layouts() } else { vec![(layout, 1.0)] }
    }

    /// Fills `corrections`, in units of `input.sigma`. `report_progress` receives the completed
    /// fraction.
    pub fn compute_corrections(
        &mut self,
        input: &NetworkInput,
        layout: SliceLayout,
        corrections: &mut [f32],
        mut report_progress: impl FnMut(f64),
    ) -> Result<()> {
        let precision = select_precision(&self.device, self.precision, input.needs_f32);
        let layouts = self.list_weighted_layouts(layout);
        corrections.par_chunks_mut(1 << 16).for_each(|chunk| chunk.fill(0.0));
        let mut completed_pass_count = 0.0;
        for &(layout, weight) in &layouts {
            let values = layout.transpose_values(input.values);
            let mappings = InputMapping::build_mappings(
                input.mean,
                input.sigma,
                input.uses_range_folding,
                weight,
            );
            let pass_count = (layouts.len() * mappings.len()) as f64;
            let runner = self.get_or_compile_runner(layout, precision, input.reserved_bytes)?;
            for mapping in mappings {
                let report_pass_progress =
                    |fraction| report_progress((completed_pass_count + fraction) / pass_count);
                runner.accumulate_corrections(
                    &values,
                    mapping,
                    &layout.get_transposed_output_region(),
                    corrections,
                    report_pass_progress,
                )?;
                completed_pass_count += 1.0;
            }
            layout.undo_transpose(corrections);
        }
        Ok(())
    }

    fn get_or_compile_runner(
        &mut self,
        layout: SliceLayout,
        precision: Precision,
        reserved_bytes: usize,
    ) -> Result<&mut CorrectionRunner> {
        let key = ProgramKey {
            grid: layout.transposed_grid(),
            dimension_count: layout.dimension_count(),
            precision,
        };
        let Self { device, model, runners, memory_budget_bytes, .. } = self;
        let get_budget = || compute_memory_budget(device, *memory_budget_bytes, reserved_bytes);
        let index = key.dimension_count - 2;
        runners[1 - index].release_if(|runner| runner.get_size_bytes() > get_budget() / 4);
        runners[index].get_or_compile(key, || {
            CorrectionRunner::new(
                device,
                select_denoising_model(model, layout)?,
                key.grid,
                precision,
                get_budget(),
            )
        })
    }
}

/// Selects the model of `choice` for `layout`, and checks that it can denoise an image of that
/// size.
pub fn select_denoising_model(choice: &ModelChoice, layout: SliceLayout) -> Result<&Model> {
    let (model, grid) = (choice.select_model(layout.dimension_count()), layout.transposed_grid());
    ensure!(!model.network().is_segmenter(), DenoiseError::UnexpectedSegmenter);
    ensure!(
        model.network().dimensions() == 2 || find_stack_axis(grid).is_none(),
        DenoiseError::TooFewSlices { grid, min_slice_count: MIN_VOLUME_EXTENT }
    );
    Ok(model)
}
