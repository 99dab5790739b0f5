//! Segments one frame: as a volume with a 3D network, or slice by slice with a 2D network.

use pgdl_core::ensure_memory;

use super::input::{InputNormalization, clip_outliers};
use super::instances::SliceStitcher;
use super::prediction::EXCLUDED_LOGIT;
use super::predictor::Predictor;
use super::pyramid::{NetworkInput, ScaleChoice};
use crate::inference::SliceLayout;
use crate::noise::filling::fill_invalid_voxels;
use crate::{Device, Grid, Model, Result};

/// An upper bound on the working memory per voxel of the network's input.
const BYTES_PER_VOXEL: usize = 72;

/// The unmeasured objects of one frame, in the image's memory order.
pub struct FrameLabels {
    pub labels: Vec<u32>,
    pub object_logits: Vec<f32>,
    pub boundary_logits: Vec<f32>,
    /// The largest dominant downsampling factor of any slice.
    pub shrink: usize,
}

pub struct FrameSegmenter<'a> {
    predictor: Predictor<'a>,
    slice_layout: SliceLayout,
    dimension_count: usize,
    /// The voxel size along the axes of the network's input, in world units.
    spacing: [f64; 3],
}

impl<'a> FrameSegmenter<'a> {
    pub fn new(
        device: &'a Device,
        model: &'a Model,
        slice_layout: SliceLayout,
        spacing: [f64; 3],
    ) -> Self {
        let (dimension_count, spacing) =
            (model.network().dimensions(), slice_layout.swap_axes(spacing));
        Self { predictor: Predictor::new(device, model), slice_layout, dimension_count, spacing }
    }

    /// Returns the smallest voxel size that the network sees, in world units.
    pub fn get_min_spacing(&self) -> f64 {
        self.spacing[..self.dimension_count].iter().copied().fold(f64::MAX, f64::min)
    }

    /// Segments `values`, which are NaN where they are masked.
    pub fn segment_frame(&mut self, values: &[f32], scale: ScaleChoice) -> Result<FrameLabels> {
        let mut values = self.slice_layout.transpose_values(values).into_owned();
        clip_outliers(&mut values);
        let normalization = InputNormalization::from_values(&values);
        if normalization.standard_deviation == 0.0 {
            let logits = vec![EXCLUDED_LOGIT; values.len()];
            let labels = vec![0; values.len()];
            return Ok(FrameLabels {
                labels,
                object_logits: logits.clone(),
                boundary_logits: logits,
                shrink: 1,
            });
        }
        let frame_grid = self.slice_layout.transposed_grid();
        let is_excluded: Vec<bool> = values.iter().map(|value| value.is_nan()).collect();
        if is_excluded.contains(&true) {
            fill_invalid_voxels(&mut values, frame_grid, &is_excluded);
        }
        values.iter_mut().for_each(|value| *value = normalization.normalize_value(*value));

        let dimension_count = self.dimension_count;
        let grid = if dimension_count == 3 { frame_grid } else { Grid { depth: 1, ..frame_grid } };
        let spacing = self.spacing.map(|size| size / self.get_min_spacing());
        let mut stitcher = SliceStitcher::default();
        let (mut object_logits, mut boundary_logits, mut shrink) = (Vec::new(), Vec::new(), 1);
        let inputs: Vec<NetworkInput> =
            (values.chunks(grid.voxel_count()).zip(is_excluded.chunks(grid.voxel_count())))
                .map(|(values, is_excluded)| NetworkInput {
                    values,
                    is_excluded,
                    grid,
                    spacing,
                    dimension_count,
                })
                .collect();
        let factor = if let ScaleChoice::Factor(factor) = scale { factor.min(1.0) } else { 1.0 };
        ensure_memory(BYTES_PER_VOXEL * inputs[0].compute_level_grid(factor).voxel_count())?;
        for input in inputs {
            let result = input.segment(&mut self.predictor, scale)?;
            stitcher.append_slice(&result.instances.labels);
            object_logits.extend(result.prediction.object_logits());
            boundary_logits.extend(result.prediction.boundary_logits());
            shrink = shrink.max(result.shrink);
        }
        let mut labels = stitcher.labels;
        self.slice_layout.undo_transpose(&mut labels);
        self.slice_layout.undo_transpose(&mut object_logits);
        self.slice_layout.undo_transpose(&mut boundary_logits);
        Ok(FrameLabels { labels, object_logits, boundary_logits, shrink })
    }
}
