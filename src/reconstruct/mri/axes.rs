//! Identification and validation of the k-space axes and the coil axis of an array.

use num_complex::Complex32;
use pgdl_core::ensure;

use crate::analysis::coordinates::iter_face_neighbors;
use crate::error::ReconstructError;
use crate::io::axes::ImageAxis;
use crate::io::header::{AxisSource, SourceFormat};
use crate::io::layout::ImageLayout;
use crate::io::samples::SampleEncoding;
use crate::io::{ComplexImage, Header};
use crate::{Grid, Result};

/// Returns the output header, and the samples of `kspace` and `maps` reordered so that the coils of
/// each frame are contiguous.
pub fn resolve_kspace_axes(
    kspace: &ComplexImage,
    maps: Option<&ComplexImage>,
) -> Result<(Header, Vec<Complex32>, Option<Vec<Complex32>>)> {
    let mut header = Header { encoding: SampleEncoding::FLOAT32, ..kspace.real().header().clone() };
    let (mut layout, shape) = (header.layout.clone(), header.shape().to_vec());
    let has_named_axes = header.axis_source != AxisSource::Default
        && layout.find_axis(ImageAxis::Channel).is_some()
        || header.axis_source == AxisSource::User;
    if let Some(maps) = maps {
        let maps_shape = maps.real().header().shape().to_vec();
        ensure!(
            maps_shape == shape,
            ReconstructError::MapsShapeMismatch { maps_shape, kspace_shape: shape }
        );
    }
    let coil_axis = match has_named_axes {
        true => layout.find_axis(ImageAxis::Channel),
        false => maps.filter(|_| shape.len() > 2).map(find_coil_axis),
    };
    if let Some(coil_axis) = coil_axis {
        log::debug!("the coil axis is axis {coil_axis} of shape {shape:?}");
        let mut axis_names = layout.axes().to_vec();
        if !has_named_axes {
            let mut spatial_names = ImageAxis::SPATIAL.into_iter();
            for &axis in layout.order().iter().filter(|&&axis| axis != coil_axis) {
                axis_names[axis] = spatial_names.next().unwrap_or(ImageAxis::Other);
            }
        }
        if layout.axes()[coil_axis] < ImageAxis::Z {
            (header.geometry, header.source_format) = (Default::default(), SourceFormat::Npy);
        }
        axis_names[coil_axis] = ImageAxis::Sample;
        layout = ImageLayout::new(shape.clone(), axis_names, layout.order());
        let output_axes: Vec<_> = (0..shape.len()).filter(|&axis| axis != coil_axis).collect();
        header.layout = layout.select_axes(&output_axes);
    }
    let mut kspace = kspace.reorder_samples(&layout);
    let maps = maps.map(|maps| maps.reorder_samples(&layout));
    center_kspace(&mut kspace, &layout, has_named_axes)?;
    Ok((header, kspace, maps))
}

/// Returns the axis of `maps` with the largest mean squared difference between adjacent samples.
/// Sensitivities are smooth in space, but differ between coils.
fn find_coil_axis(maps: &ComplexImage) -> usize {
    let (layout, samples) = (&maps.real().header().layout, maps.iter_samples().collect::<Vec<_>>());
    let mut next_stride = 1;
    let measure_roughness = |&axis: &usize| {
        let (stride, slab_length) = (next_stride, next_stride * layout.shape()[axis]);
        next_stride = slab_length;
        let pairs = samples.chunks(slab_length).flat_map(|slab| slab.iter().zip(&slab[stride..]));
        let sum_of_squares: f64 = pairs.map(|(a, b)| f64::from((a - b).norm_sqr())).sum();
        let roughness = match slab_length - stride {
            0 => 0.0,
            pairs_per_slab => sum_of_squares * slab_length as f64 / pairs_per_slab as f64,
        };
        (roughness, axis)
    };
    let roughness_by_axis: Vec<_> = layout.order().iter().map(measure_roughness).collect();
    // In an array of three axes, an axis of length 1 can only be that of a single coil.
    let singleton_axis =
        layout.shape().iter().position(|&size| size == 1).filter(|_| layout.shape().len() == 3);
    singleton_axis.unwrap_or_else(|| {
        roughness_by_axis.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |(_, axis)| axis)
    })
}

/// The maximum of the k-space energy profile along one axis.
struct EnergyPeak {
    /// The peak divided by the median of the nonzero entries.
    ratio_to_median: f64,
    is_at_end: bool,
}

impl EnergyPeak {
    fn from_profile(profile: &[f64]) -> Self {
        let mut energies: Vec<f64> =
            profile.iter().copied().filter(|&energy| energy > 0.0).collect();
        energies.sort_by(f64::total_cmp);
        let (max_energy, length) = (energies[energies.len() - 1], profile.len());
        let peak_index = profile.iter().position(|&energy| energy == max_energy).unwrap_or(0);
        Self {
            ratio_to_median: max_energy / energies[(energies.len() - 1) / 2],
            is_at_end: length >= 8
                && peak_index.abs_diff(length / 2) + 1 + length / 16 >= length / 2,
        }
    }

    fn is_prominent(&self) -> bool {
        self.ratio_to_median > 30.0
    }
}

/// Sums the squared magnitudes of `values`, which are arrays on `grid`, for each index of each axis.
pub fn compute_energy_profiles(values: &[Complex32], grid: Grid) -> [Vec<f64>; 3] {
    let [mut columns, mut rows, mut planes] = grid.sizes().map(|size| vec![0.0; size]);
    for (row_index, row) in values.chunks(grid.width).enumerate() {
        let mut row_sum = 0.0;
        for (sum, sample) in columns.iter_mut().zip(row) {
            let energy = f64::from(sample.re).powi(2) + f64::from(sample.im).powi(2);
            (*sum, row_sum) = (*sum + energy, row_sum + energy);
        }
        rows[row_index % grid.height] += row_sum;
        planes[row_index / grid.height % grid.depth] += row_sum;
    }
    [columns, rows, planes]
}

/// Applies `fftshift` to `kspace` along each axis whose energy peaks at its end. Unless
/// `has_named_axes`, fails if one axis of a volume has no peak while another does. The spectrum of
/// noise or of a single point has no peak on any axis, and is accepted.
fn center_kspace(
    kspace: &mut [Complex32],
    layout: &ImageLayout,
    has_named_axes: bool,
) -> Result<()> {
    let grid = layout.grid();
    let peaks =
        compute_energy_profiles(kspace, grid).map(|profile| EnergyPeak::from_profile(&profile));
    let shape = layout.shape().to_vec();
    let find_array_axis = |axis: usize| layout.find_axis(ImageAxis::SPATIAL[axis]).unwrap_or(0);
    for axis in (0..3).filter(|&axis| peaks[axis].is_prominent() && peaks[axis].is_at_end) {
        log::info!(
            "the k-space peaks at the end of axis {}; applying fftshift",
            find_array_axis(axis)
        );
        move_to_center(kspace, grid, axis, 0);
    }
    if !has_named_axes
        && grid.sizes().iter().all(|&size| size > 1)
        && peaks.iter().any(EnergyPeak::is_prominent)
        && let Some(axis) = peaks.iter().position(|peak| peak.ratio_to_median < 3.0)
    {
        return Err(ReconstructError::NonKspaceAxis { axis: find_array_axis(axis), shape }.into());
    }
    Ok(())
}

/// Shifts each array of `kspace` circularly along `axis`, so that `index` becomes the center.
fn move_to_center(kspace: &mut [Complex32], grid: Grid, axis: usize, index: usize) {
    let (size, stride) = (grid.sizes()[axis], grid.strides()[axis]);
    let shift = (size + size / 2 - index) % size * stride;
    kspace.chunks_mut(size * stride).for_each(|slab| slab.rotate_right(shift));
}

/// Sums the squared magnitudes of the coils of `kspace`.
pub fn sum_coil_energies(kspace: &[Complex32], grid: Grid) -> Vec<f32> {
    let mut energies = vec![0.0; grid.voxel_count()];
    for coil in kspace.chunks(energies.len()) {
        energies.iter_mut().zip(coil).for_each(|(sum, sample)| *sum += sample.norm_sqr());
    }
    energies
}

/// Moves the peak of the echo to the center of `kspace`, which multiplies the image by a linear phase.
/// The peak is the sample with the most energy among those whose neighbors were all acquired.
pub fn center_echo(kspace: &mut [Complex32], grid: Grid) {
    let energies = sum_coil_energies(kspace, grid);
    let mut peak = grid.linear_index(grid.sizes().map(|size| size / 2));
    for (index, &energy) in energies.iter().enumerate() {
        if energy > energies[peak]
            && iter_face_neighbors(grid, index).all(|neighbor| energies[neighbor] > 0.0)
        {
            peak = index;
        }
    }
    for (axis, index) in grid.unravel_index(peak).into_iter().enumerate() {
        move_to_center(kspace, grid, axis, index);
    }
}
