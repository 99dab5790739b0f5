//! Identification of the detector, angle and slice axes of a sinogram.

use std::str::FromStr;

use pgdl_core::ensure;

use crate::error::ReconstructError;
use crate::io::Header;
use crate::io::header::{AxisSource, SourceFormat};
use crate::io::samples::SampleEncoding;
use crate::io::transpose::TransposePlan;
use crate::{Grid, Image, Result};

/// The largest [`CtAxes::compute_view_inconsistency`] of a plausible sinogram. In theory it is 0,
/// because all views of a slice have the same sum.
const MAX_VIEW_INCONSISTENCY: f64 = 0.2;

/// The order of a sinogram's axes, such as `sda`: `d` for detectors, `a` for angles, `s` for
/// slices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SinogramLayout(String);

impl SinogramLayout {
    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the layout in which a detector writes the projections of `header`: the angle axis varies
    /// slowest, and the detector axis fastest.
    pub(super) fn from_projection_header(header: &Header) -> Self {
        let letters: &[char] = if header.get_spatial_axis_order(false).len() > 2 {
            &['d', 's', 'a']
        } else {
            &['d', 'a', 'a']
        };
        Self(header.get_spatial_axis_order(false).into_iter().map(|axis| letters[axis]).collect())
    }
}

impl FromStr for SinogramLayout {
    type Err = ReconstructError;

    fn from_str(text: &str) -> Result<Self, ReconstructError> {
        let layout = text.to_lowercase().replace([' ', ','], "");
        let mut sorted_letters: Vec<char> = layout.chars().collect();
        sorted_letters.sort_unstable();
        match sorted_letters[..] {
            ['a', 'd'] | ['a', 'd', 's'] => Ok(Self(layout)),
            _ => Err(ReconstructError::InvalidSinogramLayout { layout: text.to_owned() }),
        }
    }
}

/// The grid axes (0 for x, 1 for y, 2 for z) of a sinogram and of its image.
#[derive(Clone, Copy, Debug)]
pub struct CtAxes {
    /// The sinogram's detector, angle and slice axes.
    pub sinogram: [usize; 3],
    /// The image's column, row and slice axes.
    pub image: [usize; 3],
}

impl CtAxes {
    /// Combines the letters of `layout` with `axis_order`, the grid axis of each array axis. Slices that
    /// lie between the other two axes become the image's slowest axis.
    fn new(layout: &str, axis_order: &[usize]) -> Self {
        let [detector_index, angle_index] =
            ['d', 'a'].map(|letter| layout.find(letter).expect("a valid layout contains d and a"));
        let slice_axis = 3 - axis_order[detector_index] - axis_order[angle_index];
        let [row_axis, column_axis] = match detector_index.abs_diff(angle_index) {
            1 => [detector_index.min(angle_index), detector_index.max(angle_index)]
                .map(|index| axis_order[index]),
            _ if axis_order[0] == 0 => [axis_order[0], axis_order[1]],
            _ => [axis_order[1], axis_order[2]],
        };
        Self {
            sinogram: [axis_order[detector_index], axis_order[angle_index], slice_axis],
            image: [column_axis, row_axis, 3 - column_axis - row_axis],
        }
    }

    /// Selects the layout of scikit-image's `radon`, with the slice axis first for an array in
    /// NumPy's C order and last for one in nibabel's Fortran order.
    ///
    /// Returns the axes, the grid axis of each array axis, and the layout's letters.
    pub fn select_default_axes(header: &Header) -> Result<(Self, Vec<usize>, &'static str)> {
        let axis_order = header.get_spatial_axis_order(false);
        ensure!(
            axis_order.len() >= 2,
            ReconstructError::TooFewSinogramAxes { shape: header.shape().to_vec() }
        );
        let layout = match axis_order.len() {
            2 => "da",
            _ if axis_order[0] == 0 => "das",
            _ => "sda",
        };
        Ok((Self::new(layout, &axis_order), axis_order, layout))
    }

    /// Returns the axes for `layout`. If that is `None`, returns the default axes unless the view
    /// sums of `sinogram` are clearly more consistent under another layout.
    pub fn resolve_from_sinogram(
        sinogram: &Image,
        layout: Option<&SinogramLayout>,
    ) -> Result<Self> {
        let (default_axes, axis_order, default_layout) =
            Self::select_default_axes(sinogram.header())?;
        let shape = sinogram.shape().to_vec();
        if let Some(SinogramLayout(layout)) = layout {
            ensure!(
                layout.len() == axis_order.len(),
                ReconstructError::SinogramLayoutMismatch { layout: layout.clone(), shape }
            );
            return Ok(Self::new(layout, &axis_order));
        }
        let mut scored_layouts: Vec<_> = ["da", "ad", "sda", "sad", "das", "ads", "dsa", "asd"]
            .into_iter()
            .filter(|layout| layout.len() == axis_order.len())
            .map(|layout| {
                (Self::new(layout, &axis_order).compute_view_inconsistency(sinogram), layout)
            })
            .collect();
        scored_layouts.sort_by(|a, b| a.0.total_cmp(&b.0));
        let [(best_inconsistency, best_layout), (second_inconsistency, second_layout), ..] =
            scored_layouts[..]
        else {
            unreachable!("two axes have 2 layouts, and three axes have 6")
        };
        if best_inconsistency > MAX_VIEW_INCONSISTENCY
            || default_axes.compute_view_inconsistency(sinogram)
                <= (4.0 * best_inconsistency).max(0.1 * MAX_VIEW_INCONSISTENCY)
        {
            return Ok(default_axes);
        }
        ensure!(
            second_inconsistency > 4.0 * best_inconsistency,
            ReconstructError::AmbiguousSinogramLayout {
                shape,
                default_layout,
                candidates: [best_layout, second_layout],
            }
        );
        log::info!(
            "inferred layout {best_layout} (d: detectors, a: angles, s: slices) for sinogram shape \
             {shape:?} from the view sums; the `layout` option overrides it"
        );
        Ok(Self::new(best_layout, &axis_order))
    }

    /// Computes the variation of the view sums in the first frame of `sinogram`, relative to the
    /// variation of the views. The ratio prevents identical slices from being mistaken for views.
    fn compute_view_inconsistency(&self, sinogram: &Image) -> f64 {
        let grid = sinogram.grid();
        let [detector_count, view_count, _] = self.sinogram.map(|axis| grid.sizes()[axis]);
        let (mut sum_variation, mut view_variation, mut mean_energy) = (0.0, 0.0, 0.0);
        let mut values = permute_axes(sinogram.get_broadcast_frame(0), grid, self.sinogram);
        values.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 0.0);
        for slice in values.chunks(detector_count * view_count) {
            let mut mean_view = vec![0.0; detector_count];
            for view in slice.chunks(detector_count) {
                mean_view
                    .iter_mut()
                    .zip(view)
                    .for_each(|(mean, &value)| *mean += f64::from(value) / view_count as f64);
            }
            for view in slice.chunks(detector_count) {
                let iter_deviations =
                    || view.iter().zip(&mean_view).map(|(&value, mean)| f64::from(value) - mean);
                sum_variation += iter_deviations().sum::<f64>().powi(2) / detector_count as f64;
                view_variation +=
                    iter_deviations().map(|deviation| deviation * deviation).sum::<f64>();
            }
            mean_energy +=
                view_count as f64 * mean_view.iter().map(|mean| mean * mean).sum::<f64>();
        }
        let rounding_error = 1e-10 * mean_energy + f64::MIN_POSITIVE;
        ((sum_variation + rounding_error) / (view_variation + rounding_error)).sqrt()
    }
}

/// Returns a float32 copy of `header` without its affine, in which axis `axes[i]` has the size
/// `grid.sizes()[i]`.
pub fn resize_header(header: &Header, axes: [usize; 3], grid: Grid) -> Header {
    let find_new_size = |axis: usize| {
        axes.iter().position(|&candidate| candidate == axis).map(|index| grid.sizes()[index])
    };
    let layout =
        header.layout.resize_axes(|axis, size| find_new_size(axis as usize).unwrap_or(size));
    let has_positional_axes = header.is_nifti() || !header.has_named_axes();
    let source_format = if has_positional_axes { SourceFormat::Npy } else { SourceFormat::Memory };
    let mut geometry = header.geometry;
    geometry.voxel_to_world = None;
    Header {
        history: header.history.clone(),
        geometry,
        axis_source: AxisSource::File,
        ..Header::new(layout, SampleEncoding::FLOAT32, source_format)
    }
}

/// Transposes `values` so that `axes` become x, y and z.
pub fn permute_axes(values: &[f32], grid: Grid, axes: [usize; 3]) -> Vec<f32> {
    TransposePlan::new(&grid.sizes(), &[0, 1, 2], &axes).transpose_to_vec(values)
}

/// Inverts [`permute_axes`] for the same `axes`. `permuted_grid` is the grid of `values`.
pub fn unpermute_axes(values: &[f32], permuted_grid: Grid, axes: [usize; 3]) -> Vec<f32> {
    let inverse_axes =
        [0, 1, 2].map(|axis| axes.iter().position(|&candidate| candidate == axis).unwrap_or(0));
    permute_axes(values, permuted_grid, inverse_axes)
}
