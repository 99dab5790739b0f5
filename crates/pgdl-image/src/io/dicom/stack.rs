//! Sorts the slices of a series by position and time, and computes the voxel-to-world geometry.

use std::collections::BTreeMap;

use dicom_dictionary_std::tags;
use glam::{DMat4, DVec3};
use pgdl_core::{ensure, format_significant_digits};

use super::instance::parse_modality;
use super::mosaic::MosaicGeometry;
use super::slices::DicomSlice;
use super::timing::SeriesTiming;
use super::volumes::validate_volumes;
use crate::error::DicomError;
use crate::io::axes::ImageAxis;
use crate::io::geometry::{Geometry, LengthUnit};
use crate::io::header::AxisSource;

/// Slices closer than this along the slice normal have the same position.
const POSITION_TOLERANCE_PIXELS: f64 = 0.02;
/// Coplanar slices whose origins are further apart than this belong to different stacks.
const MAX_SHIFT_PIXELS: f64 = 10.0;
/// The tolerated position error as a fraction of the slice spacing. Files store rounded positions.
const MAX_RELATIVE_POSITION_ERROR: f64 = 0.1;

pub struct SliceStack {
    /// The slices in C order over `outer_axes`.
    pub slices: Vec<DicomSlice>,
    /// The axes that precede Y and X, with their sizes.
    pub outer_axes: Vec<(ImageAxis, usize)>,
    pub axis_source: AxisSource,
    pub geometry: Geometry,
}

impl SliceStack {
    /// Sorts `slices` by echo, time and position. If `allows_uneven_spacing` is true, nonuniform
    /// positions cause a warning instead of an error.
    pub fn new(
        mut slices: Vec<DicomSlice>,
        allows_uneven_spacing: bool,
    ) -> Result<Self, DicomError> {
        slices.sort_by_cached_key(DicomSlice::build_sort_key);
        let first_slice = slices[0].clone();
        let mosaic = first_slice.instance.mosaic;
        let Some(mut origin) = first_slice.position else {
            return Ok(Self::from_unpositioned_slices(slices));
        };
        let [x_direction, y_direction] =
            first_slice.direction_cosines.unwrap_or([DVec3::X, DVec3::Y]);
        let [x_spacing, y_spacing] = first_slice.parse_pixel_spacing().unwrap_or([1.0; 2]);
        let normal = x_direction.cross(y_direction).normalize();
        let mut slice_step = normal * first_slice.parse_nominal_slice_spacing().unwrap_or(1.0);
        let mut depth = mosaic.map_or(1, |mosaic| mosaic.slice_count);
        let mut frames_per_volume = 1;
        if let Some(MosaicGeometry::Uih { slice_step: step }) = mosaic.map(|mosaic| mosaic.geometry)
        {
            slice_step = step.unwrap_or(slice_step);
        } else if let Some(MosaicGeometry::Siemens { slice_normal }) =
            mosaic.map(|mosaic| mosaic.geometry)
        {
            let [mosaic_width, mosaic_height, _] = first_slice.instance.pixel_data.dimensions;
            let [width, height] = first_slice.instance.slice_size();
            origin += (x_direction * x_spacing * (mosaic_width - width) as f64
                + y_direction * y_spacing * (mosaic_height - height) as f64)
                / 2.0;
            match slice_normal {
                Some(slice_normal) => slice_step *= slice_normal.dot(normal).signum(),
                None => log::warn!(
                    "the mosaic has no slice normal in a Siemens private header, so the slice \
                     order may be reversed"
                ),
            }
        } else {
            let positions = sort_slices_by_position(&mut slices, normal, x_spacing.min(y_spacing))?;
            (origin, depth, frames_per_volume) = (positions[0], positions.len(), positions.len());
            validate_volumes(&slices, depth)?;
            if let [first_position, .., last_position] = positions[..] {
                slice_step = (last_position - first_position) / (depth - 1) as f64;
                match validate_uniform_spacing(&positions, slice_step, normal) {
                    Ok(()) => warn_if_slices_missing(&slices[0], depth),
                    Err(_) if allows_uneven_spacing => {
                        let max_error = compute_max_position_error(&positions, slice_step);
                        log::warn!(
                            "the slice spacing is uneven, so slice positions have an error of up \
                             to {} mm",
                            format_significant_digits(max_error)
                        );
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        let [x_axis, y_axis, z_axis] =
            [x_direction * x_spacing, y_direction * y_spacing, slice_step]
                .map(|axis| axis.extend(0.0));
        // Converts DICOM's LPS (left, posterior, superior) coordinates to RAS.
        let affine = DMat4::from_scale(DVec3::new(-1.0, -1.0, 1.0))
            * DMat4::from_cols(x_axis, y_axis, z_axis, origin.extend(1.0));
        let geometry = match first_slice.direction_cosines {
            Some(_) => Geometry::from_affine(affine, Some(LengthUnit::Millimeter), None),
            None => build_spacing_geometry(&first_slice, Some(slice_step.length())),
        };
        let SeriesTiming { echo_count, time_point_count, time_step_seconds } =
            SeriesTiming::from_slices(
                &slices.iter().step_by(frames_per_volume).collect::<Vec<_>>(),
            );
        Ok(Self {
            slices,
            outer_axes: vec![
                (ImageAxis::Channel, echo_count),
                (ImageAxis::Time, time_point_count),
                (ImageAxis::Z, depth),
            ],
            axis_source: AxisSource::File,
            geometry: Geometry { time_step_seconds, ..geometry },
        })
    }

    /// Sorts `slices` by instance number, and infers whether they are a time series, a volume or
    /// independent images.
    fn from_unpositioned_slices(mut slices: Vec<DicomSlice>) -> Self {
        slices.sort_by_cached_key(|slice| {
            slice.parse_number(tags::INSTANCE_NUMBER).map(|number| number as i64)
        });
        let (first_slice, instance) = (&slices[0], &slices[0].instance);
        let slice_spacing = first_slice.parse_nominal_slice_spacing();
        let is_time_series = first_slice.parse_number(tags::FRAME_TIME).is_some()
            || ["ES", "RF", "US", "XA"].contains(&parse_modality(&instance.shared_attributes));
        let is_volume = slice_spacing.is_some() || instance.frame_count > 1;
        let (axis, axis_source) = match instance.mosaic {
            Some(_) => (ImageAxis::Time, AxisSource::File),
            None if is_time_series => (ImageAxis::Time, AxisSource::File),
            None if is_volume => (ImageAxis::Z, AxisSource::Default),
            None => (ImageAxis::Other, AxisSource::File),
        };
        let outer_axes = [(axis, slices.len())]
            .into_iter()
            .chain(instance.mosaic.map(|mosaic| (ImageAxis::Z, mosaic.slice_count)))
            .collect();
        let time_step_seconds = (axis == ImageAxis::Time)
            .then(|| SeriesTiming::from_slices(&slices.iter().collect::<Vec<_>>()))
            .and_then(|timing| timing.time_step_seconds);
        let geometry =
            Geometry { time_step_seconds, ..build_spacing_geometry(first_slice, slice_spacing) };
        Self { slices, outer_axes, axis_source, geometry }
    }
}

/// Builds a geometry with voxel sizes but no orientation. `slice_spacing` is in millimetres.
fn build_spacing_geometry(slice: &DicomSlice, slice_spacing: Option<f64>) -> Geometry {
    let Some([x_spacing, y_spacing]) = slice.parse_pixel_spacing() else {
        return Geometry::default();
    };
    Geometry::from_voxel_sizes(
        [Some(x_spacing), Some(y_spacing), slice_spacing],
        [Some((LengthUnit::Millimeter, 1.0)); 3],
    )
}

/// Warns if `slice_count` is less than the Number of Slices attribute, which PET files have. This
/// detects a missing first or last slice, which leaves no gap in the positions.
fn warn_if_slices_missing(slice: &DicomSlice, slice_count: usize) {
    if let Some(expected_count) = slice.parse_number(tags::NUMBER_OF_SLICES)
        && expected_count > slice_count as f64
    {
        log::warn!(
            "the series declares {expected_count} slices, but only {slice_count} were found"
        );
    }
}

/// Reorders `slices`, which must be sorted by time, into consecutive volumes that are each sorted
/// along `normal`. Returns the slice positions of the first volume. `pixel_size` is in millimetres.
fn sort_slices_by_position(
    slices: &mut Vec<DicomSlice>,
    normal: DVec3,
    pixel_size: f64,
) -> Result<Vec<DVec3>, DicomError> {
    let get_position =
        |index: usize| slices[index].position.expect("all slices of the stack have a position");
    let mut depths: Vec<f64> =
        (0..slices.len()).map(|index| get_position(index).dot(normal)).collect();
    correct_volume_drift(slices, &mut depths);
    let mut indices_by_depth: Vec<usize> = (0..slices.len()).collect();
    indices_by_depth.sort_by(|&a, &b| depths[a].total_cmp(&depths[b]));
    // Each group has the indices of the slices at one position, in time order.
    let mut groups: Vec<Vec<usize>> = indices_by_depth
        .chunk_by(|&a, &b| depths[b] - depths[a] < POSITION_TOLERANCE_PIXELS * pixel_size)
        .map(<[_]>::to_vec)
        .collect();
    groups.iter_mut().for_each(|group| group.sort_unstable());

    let mut group_sizes: Vec<usize> = groups.iter().map(Vec::len).collect();
    group_sizes.sort_unstable();
    let volume_count = group_sizes[group_sizes.len() / 2];
    for (position_number, group) in (1..).zip(&groups) {
        ensure!(
            group.len() == volume_count,
            DicomError::SliceCountMismatch {
                position_number,
                position_count: groups.len(),
                slice_count: group.len(),
                expected_slice_count: volume_count,
            }
        );
        let is_shifted = |&index: &usize| {
            get_position(index).distance(get_position(group[0])) > MAX_SHIFT_PIXELS * pixel_size
        };
        ensure!(!group.iter().any(is_shifted), DicomError::MultipleStacks);
    }
    let positions = groups.iter().map(|group| get_position(group[0])).collect();
    let sorted_indices = (0..volume_count)
        .flat_map(|volume_index| groups.iter().map(move |group| group[volume_index]));
    *slices = sorted_indices.map(|index| slices[index].clone()).collect();
    Ok(positions)
}

/// Aligns the `depths` (positions along the slice normal) of every volume with those of the first.
/// Prospective motion correction shifts each volume slightly. Does nothing unless all volumes have
/// the same slice count, and are shifted by less than a quarter of the first volume's extent.
fn correct_volume_drift(slices: &[DicomSlice], depths: &mut [f64]) {
    // The slice count, minimum depth and maximum depth for each time index.
    let mut volume_extents = BTreeMap::<_, (usize, f64, f64)>::new();
    let get_volume_key = |slice: &DicomSlice| slice.parse_time_index().map(|index| index as i64);
    for (slice, &depth) in slices.iter().zip(&*depths) {
        let (slice_count, min_depth, max_depth) =
            volume_extents.entry(get_volume_key(slice)).or_insert((0, depth, depth));
        *slice_count += 1;
        (*min_depth, *max_depth) = (min_depth.min(depth), max_depth.max(depth));
    }
    let (_, &(first_slice_count, first_min_depth, first_max_depth)) =
        volume_extents.first_key_value().expect("`slices` is not empty");
    let max_drift = (first_max_depth - first_min_depth) / 4.0;
    if volume_extents.values().all(|&(slice_count, min_depth, _)| {
        slice_count == first_slice_count && (min_depth - first_min_depth).abs() < max_drift
    }) {
        for (depth, slice) in depths.iter_mut().zip(slices) {
            let (_, min_depth, _) = volume_extents[&get_volume_key(slice)];
            *depth -= min_depth - first_min_depth;
        }
    }
}

/// Computes the largest distance between `positions[i]` and `positions[0] + i * slice_step`.
fn compute_max_position_error(positions: &[DVec3], slice_step: DVec3) -> f64 {
    let uniform_positions = (0..).map(|index| positions[0] + slice_step * f64::from(index));
    positions
        .iter()
        .zip(uniform_positions)
        .map(|(position, uniform_position)| position.distance(uniform_position))
        .fold(0.0, f64::max)
}

/// Checks that `positions` advance by `slice_step`. On failure, the gaps along `normal` determine
/// the error variant.
fn validate_uniform_spacing(
    positions: &[DVec3],
    slice_step: DVec3,
    normal: DVec3,
) -> Result<(), DicomError> {
    let tolerance = MAX_RELATIVE_POSITION_ERROR * slice_step.length();
    if compute_max_position_error(positions, slice_step) <= tolerance {
        return Ok(());
    }
    let gaps: Vec<f64> = positions.windows(2).map(|pair| (pair[1] - pair[0]).dot(normal)).collect();
    let (min_gap, max_gap) =
        gaps.iter().fold((f64::MAX, 0f64), |(min, max), &gap| (min.min(gap), max.max(gap)));
    let is_multiple_of_min_gap =
        |gap: &f64| (gap / min_gap - (gap / min_gap).round()).abs() < MAX_RELATIVE_POSITION_ERROR;
    let large_gap_indices: Vec<usize> =
        (0..gaps.len()).filter(|&index| gaps[index] > 1.5 * min_gap).collect();
    // Three consecutive large gaps indicate a change of spacing, not missing slices.
    let has_spacing_change =
        large_gap_indices.windows(3).any(|indices| indices[2] == indices[0] + 2);
    Err(match large_gap_indices.first() {
        Some(&index) if gaps.iter().all(is_multiple_of_min_gap) && !has_spacing_change => {
            DicomError::MissingSlice {
                slice_number: index + 1,
                slice_count: positions.len(),
                gap_mm: gaps[index],
                spacing_mm: min_gap,
            }
        }
        _ if max_gap - min_gap < 1e-3 * min_gap => DicomError::NonCollinearSlices,
        _ => DicomError::UnevenSpacing { min_spacing_mm: min_gap, max_spacing_mm: max_gap },
    })
}
