//! Converts detector counts to line integrals, with flat and dark fields.

use pgdl_core::ensure;
use pgdl_image::statistics::{compute_median, estimate_robust_std};

use super::layout::SinogramLayout;
use crate::error::ReconstructError;
use crate::{Grid, Image, Result};

/// A detector is dead if its response is below this fraction of the median of its row.
const MIN_RELATIVE_RESPONSE: f32 = 0.05;
/// Lower transmissions, from photon starvation, are raised to this one.
const MIN_TRANSMISSION: f32 = 1e-5;

/// The response of each detector of each slice.
pub struct FlatField {
    darks: Vec<f32>,
    /// The flat field minus the dark field, or NaN for a dead detector.
    responses: Vec<f32>,
}

/// Averages the exposures of `fields` without their outliers, for each detector and slice of `grid`.
fn average_exposures(
    fields: &Image,
    array_name: &'static str,
    projections: &Image,
    layout: &SinogramLayout,
    grid: Grid,
) -> Result<Vec<f32>> {
    let axis_order = fields.header().get_spatial_axis_order(false);
    let letters = layout
        .as_str()
        .chars()
        .filter(|&letter| letter != 'a' || axis_order.len() == layout.as_str().len());
    let axes: Vec<(char, usize)> = letters.zip(axis_order.iter().copied()).collect();
    let [(width, detector_stride), (exposure_count, exposure_stride), (depth, slice_stride)] =
        ['d', 'a', 's'].map(|letter| {
            let axis = axes.iter().find(|(candidate, _)| *candidate == letter);
            axis.map_or((1, 0), |&(_, axis)| {
                (fields.grid().sizes()[axis], fields.grid().strides()[axis])
            })
        });
    ensure!(
        [width, depth] == [grid.width, grid.depth]
            && width * exposure_count * depth == fields.grid().voxel_count(),
        ReconstructError::FieldShapeMismatch {
            array_name,
            shape: fields.shape(),
            projection_shape: projections.shape(),
            layout: layout.as_str().into()
        }
    );
    let average_detector = |[x, _, z]: [usize; 3]| {
        let indices = (0..exposure_count)
            .map(|exposure| x * detector_stride + exposure * exposure_stride + z * slice_stride);
        let mut values: Vec<f32> = fields
            .frames()
            .flat_map(|frame| indices.clone().map(|index| frame[index]))
            .filter(|value| value.is_finite())
            .collect();
        let median = compute_median(&mut values) as f32;
        values.iter_mut().for_each(|value| *value -= median);
        let max_deviation = 6.0 * estimate_robust_std(&values) as f32;
        values.retain(|deviation| deviation.abs() <= max_deviation);
        median + values.iter().sum::<f32>() / values.len() as f32
    };
    Ok(Grid { height: 1, ..grid }.iter_positions().map(average_detector).collect())
}

impl FlatField {
    /// `grid` is that of the sinogram of `projections`, whose axes `layout` names.
    pub fn new(
        flats: &Image,
        darks: Option<&Image>,
        projections: &Image,
        layout: &SinogramLayout,
        grid: Grid,
    ) -> Result<Self> {
        let mut responses = average_exposures(flats, "flats", projections, layout, grid)?;
        let darks = darks
            .map(|darks| average_exposures(darks, "darks", projections, layout, grid))
            .transpose()?;
        let darks = darks.unwrap_or_else(|| vec![0.0; responses.len()]);
        crate::filter::add_scaled(&mut responses, &darks, -1.0);
        for row in responses.chunks_mut(grid.width) {
            let min_response =
                (MIN_RELATIVE_RESPONSE * compute_median(&mut row.to_vec()) as f32).max(0.0);
            row.iter_mut()
                .filter(|response| **response <= min_response)
                .for_each(|response| *response = f32::NAN);
        }
        Ok(Self { darks, responses })
    }

    fn iter_detector_indices(grid: Grid) -> impl Iterator<Item = usize> {
        (0..grid.height * grid.depth)
            .flat_map(move |row| (0..grid.width).map(move |x| row / grid.height * grid.width + x))
    }

    /// Converts `counts`, a sinogram on `grid`, to minus the logarithm of the transmission. A dead
    /// detector gives NaN.
    pub fn convert_counts(&self, counts: &mut [f32], grid: Grid) {
        for (view_index, view) in counts.chunks_mut(grid.width).enumerate() {
            let start = view_index / grid.height * grid.width;
            for (value, (dark, response)) in
                view.iter_mut().zip(self.darks[start..].iter().zip(&self.responses[start..]))
            {
                *value = (*value - dark) / response;
            }
            // A count at or below the dark field is taken as half of the lowest positive one.
            let lowest = view.iter().copied().filter(|&value| value > 0.0).fold(f32::NAN, f32::min);
            for value in view {
                *value = -if *value <= 0.0 {
                    (0.5 * lowest).clamp(MIN_TRANSMISSION, 1.0)
                } else {
                    *value
                }
                .ln();
            }
        }
    }

    /// Multiplies the `weights` of a sinogram on `grid` by each detector's relative response.
    pub fn apply_responses(&self, weights: &mut [f32], grid: Grid) {
        let max_response = self.responses.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        for (weight, index) in weights
            .iter_mut()
            .zip(Self::iter_detector_indices(grid))
            .filter(|(weight, _)| **weight > 0.0)
        {
            *weight *= self.responses[index] / max_response;
        }
    }
}
