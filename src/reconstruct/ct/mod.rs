//! CT with a parallel, fan or cone beam, in the layout and units of scikit-image's `radon`.

mod angle_table;
mod angles;
mod axis;
mod beam;
mod defects;
mod flat_field;
mod layout;
mod margins;
mod operator;
mod simulation;
mod sinogram;
mod stripes;

use pgdl_core::ensure;
use serde_json::json;

pub use self::angles::Angles;
use self::angles::{MAX_VIEW_COUNT, compute_median_step, generate_uniform_angles};
use self::axis::Scan;
pub use self::beam::{Beam, BeamDistances};
use self::flat_field::FlatField;
pub use self::layout::SinogramLayout;
use self::layout::{CtAxes, permute_axes, resize_header};
use self::operator::Projector;
pub use self::simulation::{project, project_beam, within_circle};
use self::sinogram::Sinogram;
use super::data_term::NoiseCorrelation;
use super::frame_problem::FrameProblem;
use super::{DataTerm, Prior, Problem};
use crate::error::ReconstructError;
use crate::graph::{PointSource, ScanGeometry};
use crate::io::{DataExchangeScan, Header};
use crate::{Error, Grid, Image, Result};

/// The geometry of a cone beam is estimated from this many central rows, which are nearly a fan.
const CONE_CENTRAL_ROW_COUNT: usize = 4;

/// The geometry and the calibration of a scan.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scanner {
    /// The projection angles.
    pub angles: Angles,
    /// The width and height of an output slice, for a sinogram from `radon(circle=False)`. If
    /// `None`, both equal the detector count, and the slice is 0 outside its inscribed circle.
    pub size: Option<[usize; 2]>,
    /// The order of the sinogram's axes. If `None`, that of `radon`, unless the samples clearly
    /// indicate another. Counts and cone beams default to a stack of projections, `asd`.
    pub layout: Option<SinogramLayout>,
    /// The shape of the beam.
    pub beam: Beam,
    /// The detector index, from 0, onto which the rotation axis projects. Estimated if `None`.
    pub center: Option<f64>,
    /// Exposures without the object, in the layout of the projections. With these, the sinogram holds
    /// counts.
    pub flats: Option<Image>,
    /// Exposures without the beam.
    pub darks: Option<Image>,
}

impl Scanner {
    /// Splits `scan` into its projections and their scanner.
    pub fn from_data_exchange(scan: DataExchangeScan) -> (Image, Self) {
        let letters = if scan.is_sinogram_order { "sad" } else { "asd" };
        let layout = letters.parse().ok().filter(|_| scan.projections.shape().len() == 3);
        let angles = scan.angles.map(Angles::List).unwrap_or_default();
        (
            scan.projections,
            Self { angles, layout, flats: scan.flats, darks: scan.darks, ..Self::default() },
        )
    }
}

/// Reads the frames of an image as sinograms of line integrals.
struct SinogramReader<'a> {
    image: &'a Image,
    axes: CtAxes,
    grid: Grid,
    flat_field: Option<FlatField>,
}

impl<'a> SinogramReader<'a> {
    fn new(image: &'a Image, scanner: &Scanner) -> Result<Self> {
        image.header().validate_not_indexed()?;
        ensure!(
            scanner.flats.is_some() || scanner.darks.is_none(),
            ReconstructError::DarksWithoutFlats
        );
        let is_projection_stack = scanner.flats.is_some() || matches!(scanner.beam, Beam::Cone(_));
        let layout = scanner.layout.clone().or_else(|| {
            is_projection_stack.then(|| SinogramLayout::from_projection_header(image.header()))
        });
        let axes = match layout.is_none() && scanner.beam != Beam::Parallel {
            true => CtAxes::select_default_axes(image.header())?.0,
            false => CtAxes::resolve_from_sinogram(image, layout.as_ref())?,
        };
        let grid = Grid::from(axes.sinogram.map(|axis| image.grid().sizes()[axis]));
        ensure!(
            grid.width <= MAX_VIEW_COUNT,
            ReconstructError::TooManyDetectors {
                detector_count: grid.width,
                max_count: MAX_VIEW_COUNT
            }
        );
        let flat_field = scanner.flats.as_ref().zip(layout).map(|(flats, layout)| {
            FlatField::new(flats, scanner.darks.as_ref(), image, &layout, grid)
        });
        Ok(Self { image, axes, grid, flat_field: flat_field.transpose()? })
    }

    /// Reads frame `frame_index` without its outliers and its reading of air. Also returns the factor by
    /// which its values were divided.
    fn read_sinogram(
        &self,
        frame_index: usize,
        angles: &[f64],
        axis_position: Option<f64>,
    ) -> Result<(Sinogram, f64)> {
        let mut values = permute_axes(
            self.image.get_broadcast_frame(frame_index),
            self.image.grid(),
            self.axes.sinogram,
        );
        self.flat_field.as_ref().inspect(|field| field.convert_counts(&mut values, self.grid));
        let Sinogram { values, weights, grid } = Sinogram::new(self.grid, values);
        let DataTerm { values, weights, scale, .. } = DataTerm::from_weights(values, weights);
        let mut sinogram = Sinogram { values, weights, grid };
        ensure!(
            sinogram.weights.contains(&1.0),
            ReconstructError::NoValidProjections { frame_index }
        );
        ensure!(
            self.flat_field.is_some() || !sinogram.has_bright_ends(),
            ReconstructError::UncorrectedCounts
        );
        // The step of a half turn is doubled, in case the scan turns out to be a full turn.
        let max_motion = compute_median_step(angles).to_radians() * grid.width as f64;
        sinogram.remove_outliers(axis_position, max_motion as usize + 2);
        sinogram.subtract_air();
        Ok((sinogram, scale))
    }

    /// Estimates from the first frame what `scanner` does not specify.
    fn estimate_geometry(&self, scanner: &Scanner) -> Result<Projector> {
        let Grid { width, height: view_count, .. } = self.grid;
        let source = scanner.beam.to_point_source(width)?;
        let mut angles = scanner
            .angles
            .resolve_degrees(Some(view_count), if source.is_some() { 360.0 } else { 180.0 })?;
        if let Some(center) = scanner.center {
            ensure!(
                (0.0..=(width - 1) as f64).contains(&center),
                Error::from_parameter(
                    "center",
                    format!("a detector index from 0 to {}", width - 1),
                    center
                )
            );
        }
        let is_cone = source.is_some_and(|source| source.is_cone);
        let row_count = if is_cone { CONE_CENTRAL_ROW_COUNT } else { usize::MAX };
        let (mut sinogram, _) = self.read_sinogram(0, &angles, scanner.center)?;
        let values = &sinogram.average_slices(row_count);
        let source_distance = source.map_or(f64::INFINITY, |source| source.distance);
        if scanner.angles == Angles::Auto && source.is_none() && view_count >= 8 {
            let sigma = Sinogram::new(Grid { depth: 1, ..self.grid }, values.clone())
                .estimate_local_sigma();
            // The last view of a full turn may repeat the first.
            let candidates = [view_count, view_count - 1].map(|count| {
                generate_uniform_angles(0.0, 360.0 * view_count as f64 / count as f64, view_count)
            });
            let score_angles = |angles: Vec<f64>| {
                Some((
                    Scan { values, angles: &angles, source_distance }.test_full_turn(sigma)?,
                    angles,
                ))
            };
            if let Some((_, full_turn)) =
                candidates.into_iter().filter_map(score_angles).min_by(|a, b| a.0.total_cmp(&b.0))
            {
                log::info!(
                    "opposite views match, so the scan covers 360 degrees; the `angles` option overrides this"
                );
                angles = full_turn;
            }
        }
        if scanner.center.is_none() {
            // Without an axis, concentric edges were taken for faulty detectors.
            let scan = Scan { values, angles: &angles, source_distance };
            let position = scan.find_rotation_axis(sinogram.estimate_truncation() > 0);
            (sinogram, _) = self.read_sinogram(0, &angles, Some(position))?;
        }
        let values = &sinogram.average_slices(row_count);
        let max_margin =
            ((source_distance / PointSource::MIN_DISTANCE_RATIO - width as f64) as usize / 2)
                .min((MAX_VIEW_COUNT - width) / 2);
        let margin = sinogram.estimate_truncation().min(max_margin);
        if margin > 0 {
            log::info!(
                "the object is wider than the detector; modeling {margin} more pixels on each side"
            );
        }
        let axis_position = scanner.center.unwrap_or_else(|| {
            Scan { values, angles: &angles, source_distance }.find_rotation_axis(margin > 0)
        });
        if scanner.center.is_none() && axis_position != (width / 2) as f64 {
            log::info!(
                "the rotation axis is at detector {axis_position:.2}; the `center` option overrides this"
            );
        }
        ensure!(
            source.is_none()
                || !Scan { values, angles: &angles, source_distance }.is_fan_reversed(),
            ReconstructError::ReversedFanBeam
        );
        let geometry = ScanGeometry { axis_position, source };
        Ok(Projector {
            geometry,
            angles,
            sinogram_grid: self.grid,
            margin,
            slice_size: scanner.size,
            axes: self.axes,
        })
    }

    fn build_frame(
        &self,
        projector: &Projector,
        frame_index: usize,
        sigma: Option<f64>,
    ) -> Result<FrameProblem> {
        let axis_position = projector.geometry.axis_position;
        let (mut sinogram, scale) =
            self.read_sinogram(frame_index, &projector.angles, Some(axis_position))?;
        let ring_variance = sinogram.remove_rings(axis_position);
        if let Some(flat_field) = &self.flat_field {
            flat_field.apply_responses(&mut sinogram.weights, self.grid);
            sinogram.apply_variance_slope(scale);
        } else if sigma.is_none()
            // Only the view sums of a parallel beam tell photon noise from edges.
            && projector.geometry.source.is_none()
            && let slope @ 1e-9.. = sinogram.estimate_variance_slope()
        {
            sinogram.apply_variance_slope(slope);
        }
        let mut data = DataTerm {
            sigma: sinogram.estimate_sigma(),
            values: sinogram.values,
            weights: sinogram.weights,
            scale,
            correlation: None,
            saturation_mask: None,
        };
        sigma.inspect(|&sigma| data.set_sigma(sigma));
        let offset_energy = ring_variance * self.grid.height as f64;
        let fraction = (offset_energy / (offset_energy + data.sigma.powi(2))).min(0.9);
        data.correlation =
            (ring_variance > 0.0).then_some(NoiseCorrelation::ColumnOffsets(fraction));
        let prior = Prior {
            is_nonnegative: self.flat_field.is_some() || data.is_nonnegative(self.grid),
            ..Prior::default()
        };
        Ok(FrameProblem { modality: Box::new(projector.clone()), data, prior })
    }

    fn build_output_header(&self, scanner: &Scanner) -> Result<Header> {
        let [width, height] = scanner.size.unwrap_or([self.grid.width; 2]);
        ensure!(
            [width, height].iter().all(|size| (1..=self.grid.width).contains(size)),
            ReconstructError::SliceSizeOutOfRange {
                width,
                height,
                detector_count: self.grid.width
            }
        );
        let mut header = resize_header(
            &self.image.header().without_alpha(),
            self.axes.image,
            Grid::volume(width, height, self.grid.depth),
        );
        let [pitch, _, slice_spacing] =
            self.axes.sinogram.map(|axis| header.geometry.voxel_size[axis]);
        let pixel_size =
            scanner.beam.get_distances().map(BeamDistances::compute_voxel_size).or(pitch);
        let slice_spacing =
            if let Beam::Cone(_) = scanner.beam { pixel_size } else { slice_spacing };
        for (axis, size) in self.axes.image.into_iter().zip([pixel_size, pixel_size, slice_spacing])
        {
            header.geometry.voxel_size[axis] = size;
        }
        if scanner.beam != Beam::Parallel {
            header.geometry.unit = None;
        }
        Ok(header)
    }
}

impl<'a> Problem<'a> {
    /// Creates a CT problem. `sinogram` holds line integrals, or counts if `scanner` has flat fields.
    /// The output is the attenuation per pixel, centered on the rotation axis.
    ///
    /// Samples that are not finite, outliers and faulty detectors are treated as missing.
    pub fn ct(sinogram: &'a Image, scanner: &Scanner) -> Result<Self> {
        let reader = SinogramReader::new(sinogram, scanner)?;
        let (header, projector) =
            (reader.build_output_header(scanner)?, reader.estimate_geometry(scanner)?);
        let settings = json!({
            "first_angle": projector.angles.first(),
            "last_angle": projector.angles.last(),
            "views": projector.angles.len(),
            "size": scanner.size,
            "center": projector.geometry.axis_position,
            "beam": scanner.beam,
            "flats": scanner.flats.as_ref().map(Image::compute_checksum),
            "darks": scanner.darks.as_ref().map(Image::compute_checksum),
        });
        let build_frame = Box::new(move |_: &_, frame_index, sigma| {
            reader.build_frame(&projector, frame_index, sigma)
        });
        Ok(Self { header, source: None, operator_name: "ct", settings, build_frame })
    }
}
