//! The results of [`locate`](fn@super::locate).

use std::fmt;

use pgdl_core::format_significant_digits;
use serde::Serialize;

/// One detected activation, or one peak of a statistical map. Positions and lengths are in world
/// units, or in voxels if the image has no geometry.
#[derive(Clone, Debug, Serialize)]
pub struct Detection {
    /// The center of the fitted Gaussian, or the peak voxel of a non-Gaussian region or a cluster.
    pub position: [f64; 3],
    /// `position` in voxel coordinates, with the origin at the center of the first voxel.
    pub voxel: [f64; 3],
    /// The signed peak height relative to the background. In a map, the value at the peak.
    pub amplitude: f64,
    /// The z-score of the matched filter: its response over its standard deviation under noise. In
    /// a map, `amplitude` over sigma.
    pub score: f64,
    /// The center of mass: `position` for a Gaussian in an image, and the cluster's in a map.
    pub centre_of_mass: [f64; 3],
    /// The volume above half maximum, or the area in 2D. In a map, the size of the cluster.
    pub volume: f64,
    /// The Gaussian fit, or `None` if the activation is not Gaussian.
    pub fit: Option<GaussianFit>,
    /// In a statistical map, the cluster of this peak and the p-values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterPeak>,
}

/// The parameters and standard errors of a Gaussian fit.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct GaussianFit {
    /// The center. Except in a statistical map, it equals [`Detection::position`].
    pub position: [f64; 3],
    /// The standard error of each coordinate of `position`.
    pub position_error: [f64; 3],
    /// The signed height. Except in a statistical map, it equals [`Detection::amplitude`].
    pub amplitude: f64,
    /// The standard error of `amplitude`.
    pub amplitude_error: f64,
    /// The Gaussian's standard deviation: the geometric mean over its principal axes.
    pub width: f64,
    /// The standard error of `width`.
    pub width_error: f64,
    /// The ratio of the largest to the smallest standard deviation along the principal axes.
    pub elongation: f64,
    /// The mean squared residual divided by the noise variance. Close to 1 for a good fit.
    pub chi_square: f64,
}

/// A peak of a statistical map, and its cluster. The p-values are two-sided, and corrected for the
/// family-wise error over the search region.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ClusterPeak {
    /// The number of the cluster in its frame, from 1.
    pub id: usize,
    /// The rank of the peak in its cluster: 1 for the highest, and 2 to 4 for the sub-peaks.
    pub peak: usize,
    /// The number of voxels of the cluster.
    pub voxels: usize,
    /// The volume of the cluster, or its area in 2D.
    pub size: f64,
    /// The probability that noise has a peak of this magnitude.
    pub peak_p: f64,
    /// The probability that noise has a cluster of this size. `None` if the smoothness is unknown,
    /// or the threshold is below a z-score of about 2.
    pub cluster_p: Option<f64>,
}

/// The null model and the cluster counts of a statistical map.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MapSummary {
    /// The degrees of freedom of a t map, or `None` if the values are taken as z-scores.
    pub dof: Option<f64>,
    /// Whether the values below some threshold had been set to zero.
    pub is_thresholded: bool,
    /// The smoothness: the full width at half maximum along each voxel axis, in world units.
    pub fwhm: Option<[f64; 3]>,
    /// The number of voxels for which the p-values are corrected.
    pub search_voxels: usize,
    /// The number of listed clusters.
    pub clusters: usize,
    /// The number of clusters above the default threshold that were omitted as not significant.
    pub insignificant_clusters: usize,
}

/// The background that is subtracted before detection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BackgroundModel {
    /// No background, for a statistical map.
    Zero,
    /// A quadratic polynomial, or a low-pass filter if that does not fit.
    Smooth,
    /// The anatomy, as estimated by the background network.
    Anatomy,
}

/// The result of [`locate`](fn@super::locate) for one frame.
#[derive(Clone, Debug, Serialize)]
pub struct FrameDetections {
    /// The activations by decreasing magnitude of their score, or a map's peaks by cluster.
    pub detections: Vec<Detection>,
    /// The typical standard deviation of the noise. It is 0 for a constant frame, and NaN for a
    /// frame that was skipped because it has too few valid voxels.
    pub sigma: f64,
    /// The correlation of the noise between adjacent voxels along x, y and z.
    pub correlation: [f64; 3],
    /// The detection threshold on the z-score, or the cluster-forming threshold of a map.
    pub threshold: f64,
    /// The background model that was selected.
    pub background: BackgroundModel,
    /// The null model, if the frame is a statistical map.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub map: Option<MapSummary>,
}

impl FrameDetections {
    /// Creates the result for a frame that was not searched, for the reason that `sigma` encodes.
    pub(super) fn new_empty(sigma: f64) -> Self {
        Self {
            detections: Vec::new(),
            sigma,
            correlation: [0.0; 3],
            threshold: 0.0,
            background: BackgroundModel::Smooth,
            map: None,
        }
    }
}

impl fmt::Display for FrameDetections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(map) = &self.map {
            return format_map_summary(f, map, self.threshold);
        }
        if self.sigma.is_nan() {
            return f.write_str("skipped; the frame has too few valid voxels");
        }
        if self.sigma == 0.0 {
            return f.write_str("0 detected; the frame is constant");
        }
        let background = match self.background {
            BackgroundModel::Zero => "zero",
            BackgroundModel::Smooth => "smooth",
            BackgroundModel::Anatomy => "anatomy",
        };
        let noise_kind = if self.correlation == [0.0; 3] { "white" } else { "correlated" };
        write!(
            f,
            "{} detected; background: {background}; {noise_kind} noise of sigma {}; threshold {}",
            self.detections.len(),
            format_significant_digits(self.sigma),
            self.threshold
        )
    }
}

fn format_map_summary(f: &mut fmt::Formatter<'_>, map: &MapSummary, threshold: f64) -> fmt::Result {
    let plural_suffix = if map.clusters == 1 { "" } else { "s" };
    write!(
        f,
        "{} cluster{plural_suffix} beyond ±{}",
        map.clusters,
        format_significant_digits(threshold)
    )?;
    if map.insignificant_clusters > 0 {
        write!(f, ", and {} not significant", map.insignificant_clusters)?;
    }
    f.write_str(if map.is_thresholded { "; thresholded " } else { "; " })?;
    match map.dof {
        Some(dof) => write!(f, "t map with {dof} degrees of freedom")?,
        None => f.write_str("z map")?,
    }
    write!(f, "; {} voxels searched", map.search_voxels)?;
    map.fwhm.map_or(Ok(()), |[x, y, z]| write!(f, "; FWHM {x:.1} x {y:.1} x {z:.1}"))
}
