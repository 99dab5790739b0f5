//! Inpainting of missing voxels or slices.

use pgdl_core::ensure;
use pgdl_image::statistics::{find_min_max, is_mask_value_set};
use serde_json::json;

use super::data_term::DataTerm;
use super::frame_problem::{FrameProblem, Modality};
use super::schedule::Artifact;
use super::voxel_mask::{interpolate_missing, read_measured_voxels};
use super::voxel_noise::estimate_voxel_noise;
use super::{LinearOperator, Prior, Problem};
use crate::error::ReconstructError;
use crate::graph::{Graph, Shape, Tensor};
use crate::inference::{SliceLayout, find_stack_axis};
use crate::{Device, Grid, Image, Result};

impl<'a> Problem<'a> {
    /// Creates an inpainting problem. A voxel is missing where `image` is not finite or `missing`
    /// is nonzero.
    ///
    /// `missing` has one frame, or as many as `image`.
    pub fn inpaint(image: &'a Image, missing: Option<&'a Image>) -> Result<Self> {
        image.header().validate_not_indexed()?;
        let settings = json!({ "missing": missing.map(Image::compute_checksum) });
        let missing = missing.map(|mask| mask.align_mask_to(image.header())).transpose()?;
        match &missing {
            Some(mask) => validate_mask_polarity(image, mask)?,
            None if image.samples().iter().all(|sample| sample.is_finite()) => {
                log::warn!(
                    "no voxel is NaN, so none is inpainted; the `missing` option takes a mask"
                )
            }
            None => {}
        }
        let build_frame = Box::new(move |device: &_, frame_index, sigma| {
            let (mut data, hot_voxel_indices) =
                read_measured_voxels(image, frame_index, missing.as_deref())?;
            let (grid, layout) = (image.grid(), SliceLayout::from_header(image.header()));
            let (_, photon_noise) = estimate_voxel_noise(device, &mut data, layout, sigma, false)?;
            let slice_layout = Some(select_slice_layout(layout, &data.weights));
            let prior =
                Prior { is_nonnegative: data.is_nonnegative(grid), slice_layout, photon_noise };
            Ok(FrameProblem {
                modality: Box::new(IdentityOperator { grid, hot_voxel_indices }),
                data,
                prior,
            })
        });
        Ok(Self {
            header: image.header().without_alpha(),
            source: Some(image),
            operator_name: "inpaint",
            settings,
            build_frame,
        })
    }
}

/// Rejects a `missing` mask under which the measured voxels are constant and the missing ones vary.
/// Inversion is a likely mistake, because all other masks mark the valid voxels.
fn validate_mask_polarity(image: &Image, missing: &Image) -> Result<()> {
    let [(measured_min, measured_max), (missing_min, missing_max)] =
        [false, true].map(|is_missing| {
            let pairs = image.samples().iter().zip(missing.samples().iter().cycle());
            find_min_max(
                pairs
                    .filter(|(_, mask_value)| is_mask_value_set(**mask_value) == is_missing)
                    .map(|(&value, _)| value),
            )
        });
    ensure!(
        measured_min != measured_max || missing_min >= missing_max,
        ReconstructError::InvertedMask { value: measured_min }
    );
    Ok(())
}

/// Returns a layout that denoises across slices if the missing fractions of two slices differ by more
/// than a quarter, because a mostly missing slice can only be filled from its neighbors.
fn select_slice_layout(layout: SliceLayout, weights: &[f32]) -> SliceLayout {
    let (grid, Some(axis)) = (layout.image_grid(), layout.get_through_plane_axis()) else {
        return layout;
    };
    let mut missing_counts = vec![0; grid.sizes()[axis]];
    for (position, &weight) in grid.iter_positions().zip(weights) {
        missing_counts[position[axis]] += usize::from(weight == 0.0);
    }
    let extremes = missing_counts.iter().max().zip(missing_counts.iter().min());
    let count_range = extremes.map_or(0, |(max, min)| max - min);
    match (4 * count_range > weights.len() / missing_counts.len(), find_stack_axis(grid)) {
        (false, _) => layout,
        (true, None) => SliceLayout::from_volume_grid(grid),
        (true, Some(_)) => {
            SliceLayout::from_volume_grid(grid).with_default_slice_axis((axis + 2) % 3)
        }
    }
}

/// Measures each voxel directly. The data term gives the missing ones no weight.
struct IdentityOperator {
    grid: Grid,
    hot_voxel_indices: Vec<usize>,
}

impl LinearOperator for IdentityOperator {
    fn image_shape(&self) -> Shape {
        Shape::new(1, self.grid, 1)
    }

    fn add_forward(&self, _graph: &mut Graph, image: Tensor) -> Tensor {
        image
    }

    fn cg_step_count(&self) -> usize {
        1
    }
}

impl Modality for IdentityOperator {
    fn reconstruct_direct(
        &self,
        _device: &Device,
        data: &DataTerm,
        _strength: f64,
    ) -> Result<Vec<f32>> {
        Ok(interpolate_missing(data, self.grid))
    }

    fn get_artifact(&self) -> Artifact {
        Artifact::Gaps
    }

    fn passthrough_indices(&self) -> &[usize] {
        &self.hot_voxel_indices
    }

    fn describe_mismatch(&self) -> &'static str {
        "the image may have fine texture or correlated noise"
    }
}
