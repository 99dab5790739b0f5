//! Detection and measurement of activations: spots in an image, or the clusters of a statistical
//! map.

mod correlation;
mod fitting;
mod geometry;
mod image;
mod map;
mod report;
mod results;
mod statistics;
mod table;

use pgdl_core::{ensure, ensure_memory};
use pgdl_image::header::TestStatistic;
use rayon::prelude::*;

use self::geometry::FrameGeometry;
use self::image::SpotDetector;
use self::map::{ValueStatistics, list_cluster_peaks};
pub use self::report::render_activation_report;
pub use self::results::{
    BackgroundModel, ClusterPeak, Detection, FrameDetections, GaussianFit, MapSummary,
};
use super::coordinates::CoordinateSystem;
use crate::error::AnalysisError;
use crate::noise::validate_sigma;
use crate::{Device, Error, Image, Result};

/// The peak memory of the search of a frame.
const BYTES_PER_VOXEL: usize = 48;
/// Frames up to this size are searched in parallel, because much of a search is sequential.
const MAX_PARALLEL_VOXEL_COUNT: usize = 1 << 20;

/// What the input of [`locate`] is.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    strum::EnumMessage,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum InputKind {
    /// Decide from the NIfTI intent and the values
    #[default]
    Auto,
    /// An image, whose background and noise are estimated
    Image,
    /// A map of z or t statistics, whose background is zero
    Map,
}

/// Options of [`locate`]. The defaults need no tuning.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LocateOptions {
    /// The family-wise error rate: an upper bound on the probability of any detection in a frame
    /// of pure noise. In `(0, 0.5]`; defaults to 0.05.
    pub rate: f64,
    /// The standard deviation of the noise. If `None`, it is estimated in an image, and 1 in a
    /// statistical map. The correlation of the noise is always estimated.
    pub sigma: Option<f64>,
    /// Voxels where the mask is zero are ignored.
    pub mask: Option<Image>,
    /// Whether the input is an image or a statistical map.
    pub kind: InputKind,
    /// For a map: the cluster-forming threshold on the magnitude. Every cluster above it is listed.
    /// If `None`, a thresholded map keeps its own threshold; for any other it is a z-score of 3.1,
    /// and only the clusters that are significant at `rate` are listed.
    pub threshold: Option<f64>,
    /// For a map: the smallest number of voxels of a listed cluster.
    pub min_size: Option<usize>,
    /// For a t map: the degrees of freedom. If `None`, they are read from the NIfTI header, and
    /// without them the values are taken as z-scores.
    pub dof: Option<f64>,
}

impl Default for LocateOptions {
    fn default() -> Self {
        Self {
            rate: 0.05,
            sigma: None,
            mask: None,
            kind: InputKind::Auto,
            threshold: None,
            min_size: None,
            dof: None,
        }
    }
}

impl LocateOptions {
    fn validate_ranges(&self) -> Result<()> {
        ensure!(
            self.rate > 0.0 && self.rate <= 0.5,
            Error::from_parameter("rate", "a probability above 0 and at most 0.5", self.rate)
        );
        validate_sigma(self.sigma)?;
        ensure!(self.sigma != Some(0.0), Error::from_parameter("sigma", "a number above 0", 0));
        if let Some(threshold) = self.threshold {
            ensure!(
                threshold > 0.0 && threshold.is_finite(),
                Error::from_parameter("threshold", "a finite number above 0", threshold)
            );
        }
        if let Some(dof) = self.dof {
            ensure!(
                dof >= 1.0 && dof.is_finite(),
                Error::from_parameter("dof", "a finite number of at least 1", dof)
            );
        }
        Ok(())
    }

    /// Returns the name of an option that is set and applies only to statistical maps.
    fn find_map_option(&self) -> Option<&'static str> {
        [
            ("threshold", self.threshold.is_some()),
            ("min_size", self.min_size.is_some()),
            ("dof", self.dof.is_some()),
        ]
        .into_iter()
        .find_map(|(name, is_set)| is_set.then_some(name))
    }
}

/// Detects and measures the activations in each frame of `image`.
///
/// ```
/// use pgdl::analysis::locate;
/// use pgdl::phantom::{Scenario, simulate};
/// use pgdl::{Device, Grid};
///
/// let (device, grid) = (Device::cpu(), Grid::volume(64, 64, 64));
/// let scene = Scenario::Brain.scene(grid, 1);
/// let phantom = simulate(&device, &scene, grid, 0.05, 1)?;
/// let frames = locate(&device, &phantom.noisy, &Default::default())?;
/// assert_eq!(frames[0].detections.len(), scene.activations(grid).len());
/// # Ok::<(), pgdl::Error>(())
/// ```
pub fn locate(
    device: &Device,
    image: &Image,
    options: &LocateOptions,
) -> Result<Vec<FrameDetections>> {
    options.validate_ranges()?;
    image.header().validate_not_indexed()?;
    ensure_memory(BYTES_PER_VOXEL * image.grid().voxel_count())?;
    let mask = options.mask.as_ref().map(|mask| mask.align_mask_to(image.header())).transpose()?;
    let geometry = FrameGeometry::new(CoordinateSystem::from_image(image));
    let frames = image.frames().enumerate().map(|(frame_index, values)| {
        (frame_index, values, mask.as_deref().map(|mask| mask.get_broadcast_frame(frame_index)))
    });
    if is_statistical_map(image, options)? {
        let statistic = image.header().get_test_statistic();
        ensure!(statistic != Some(TestStatistic::Other), AnalysisError::UnsupportedStatistic);
        let dof = options.dof.or(statistic.and_then(TestStatistic::get_dof));
        return collect_frames(frames.map(|(frame_index, values, mask)| {
            list_cluster_peaks(frame_index, values, mask, dof, &geometry, options)
        }));
    }
    let frames: Vec<_> = frames.collect();
    let is_small = image.grid().voxel_count() <= MAX_PARALLEL_VOXEL_COUNT;
    let (results, inconclusive_frames): (Vec<_>, Vec<_>) = frames
        .par_iter()
        .with_min_len(if is_small {
            frames.len().div_ceil(4 * rayon::current_num_threads())
        } else {
            frames.len()
        })
        .map_init(
            || SpotDetector::new(device, image, &geometry, options),
            |detector, &(frame_index, values, mask)| {
                (
                    detector.detect_spots(frame_index, values, mask),
                    detector.inconclusive_frame.take(),
                )
            },
        )
        .unzip();
    let results = collect_frames(results.into_iter())?;
    match inconclusive_frames.into_iter().flatten().next() {
        Some(error) if results.iter().all(|frame| frame.detections.is_empty()) => Err(error.into()),
        _ => Ok(results),
    }
}

/// Collects the `results` of the frames. A frame with too few valid voxels is skipped with a
/// warning, and is an error only if all frames are.
fn collect_frames(
    results: impl Iterator<Item = Result<FrameDetections>>,
) -> Result<Vec<FrameDetections>> {
    let (mut frames, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        frames.push(match result {
            Err(Error::Analysis(error @ AnalysisError::TooFewValidVoxels { .. })) => {
                errors.push(error);
                FrameDetections::new_empty(f64::NAN)
            }
            result => result?,
        });
    }
    let skipped_count = errors.len();
    if let Some(error) = errors.into_iter().next() {
        ensure!(skipped_count < frames.len(), error);
        log::warn!("skipped {skipped_count} of {} frames: {error}", frames.len());
    }
    Ok(frames)
}

/// Decides whether `image` is a statistical map, from `options`, its header, or else its first
/// frame that is not zero. Returns an error if an option for maps is set for any other image.
fn is_statistical_map(image: &Image, options: &LocateOptions) -> Result<bool> {
    let (header, map_option) = (image.header(), options.find_map_option());
    let is_map = match options.kind {
        InputKind::Image => false,
        InputKind::Map => true,
        InputKind::Auto if header.get_test_statistic().is_some() => true,
        InputKind::Auto => {
            let statistics =
                image.frames().find_map(|values| ValueStatistics::new(values, image.grid()));
            match map_option {
                Some(_) => statistics.is_none_or(|statistics| statistics.has_zero_background()),
                None => statistics.is_some_and(|statistics| {
                    let is_map =
                        statistics.is_statistical_map(header.get_anatomical_affine().is_some());
                    if is_map && options.sigma.is_none() {
                        statistics.warn_if_overdispersed();
                    }
                    is_map
                }),
            }
        }
    };
    match map_option {
        Some(name) if !is_map => Err(AnalysisError::MapOptionForImage { name }.into()),
        _ => Ok(is_map),
    }
}
