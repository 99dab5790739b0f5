//! The shape of the X-ray beam.

use pgdl_core::ensure;

use crate::error::ReconstructError;
use crate::graph::PointSource;
use crate::{Error, Result};

/// The shape of the beam. The detector is flat, and the scan is a circle.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Beam {
    /// Parallel rays, as at a synchrotron.
    #[default]
    Parallel,
    /// A point source in the plane of each slice.
    Fan(BeamDistances),
    /// One point source, opposite to the middle of the detector's rows.
    Cone(BeamDistances),
}

/// The dimensions of a fan or cone beam, all in one unit. A voxel of the result is the pitch divided
/// by the magnification.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct BeamDistances {
    /// From the source to the rotation axis.
    pub source_distance: f64,
    /// From the rotation axis to the detector.
    pub detector_distance: f64,
    /// The spacing of the detector's square pixels.
    pub pitch: f64,
}

impl Beam {
    pub(super) fn get_distances(self) -> Option<BeamDistances> {
        match self {
            Self::Parallel => None,
            Self::Fan(distances) | Self::Cone(distances) => Some(distances),
        }
    }

    /// Validates the distances, and converts them to voxels for a detector of `detector_count` columns.
    pub(super) fn to_point_source(self, detector_count: usize) -> Result<Option<PointSource>> {
        let Some(BeamDistances { source_distance, detector_distance, pitch }) =
            self.get_distances()
        else {
            return Ok(None);
        };
        for (name, value) in [("source_distance", source_distance), ("pitch", pitch)] {
            ensure!(
                value.is_normal() && value > 0.0,
                Error::from_parameter(name, "a positive length", value)
            );
        }
        ensure!(
            (0.0..f64::MAX).contains(&detector_distance),
            Error::from_parameter("detector_distance", "a non-negative length", detector_distance)
        );
        // Beyond this distance the beam is parallel to within the rounding of the projector.
        let distance =
            ((source_distance + detector_distance) / pitch).min(1e3 * detector_count as f64);
        ensure!(
            distance >= detector_count as f64,
            ReconstructError::SourceTooNear { distance, detector_count }
        );
        Ok(Some(PointSource {
            distance,
            is_cone: matches!(self, Self::Cone(_)),
            is_magnification_weighted: false,
        }))
    }
}

impl BeamDistances {
    pub(super) fn compute_voxel_size(self) -> f64 {
        self.pitch * self.source_distance / (self.source_distance + self.detector_distance)
    }
}
