//! Errors of reconstruction.

use pgdl_core::{ErrorKind, Grid};

/// Errors of reconstruction.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum ReconstructError {
    /// The reconstructed image has non-finite samples.
    #[error("the reconstruction overflows float32; scale the input down")]
    OutputOverflow,
    /// The PSF, the k-space or the sensitivity maps contain NaN or infinity.
    #[error("the {array_name} array contains NaN or infinite samples; set them to 0")]
    NonFiniteArray { array_name: &'static str },
    /// The PSF, the k-space or the sensitivity maps contain only zeros.
    #[error("the {array_name} array is all zeros")]
    AllZeroArray { array_name: &'static str },

    /// The weights of a data term are not one finite, non-negative number per measurement.
    #[error("expected {measurement_count} weights from 0 to 1e12, one per measurement")]
    InvalidWeights { measurement_count: usize },
    /// An axis is too long for the Fourier transform.
    #[error("expected 1 to {max_length} voxels per axis, got {grid}")]
    AxisTooLong { grid: Grid, max_length: usize },

    /// Every voxel of a frame is missing.
    #[error(
        "frame {frame_index} has no measured voxel: every voxel is NaN or marked as missing by a \
         nonzero mask value, and frames are reconstructed independently"
    )]
    NoMeasuredVoxels { frame_index: usize },
    /// The mask appears to mark the measured voxels instead of the missing ones.
    #[error(
        "the mask appears inverted: every voxel where it is zero has the value {value}; \
         it must be zero where voxels were measured"
    )]
    InvertedMask { value: f32 },

    /// The PSF cannot be normalized, because its sum is negative or close to zero.
    #[error("the PSF sums to {sum:.3e}, expected a clearly positive sum; check its background")]
    NonPositivePsfSum { sum: f64 },
    /// The PSF has its origin at index 0 instead of at the center.
    #[error(
        "the PSF peaks in its corner, with weight {corner_weight:.3e} there and \
         {center_weight:.3e} at the center; center it, as with NumPy's fftshift"
    )]
    UncenteredPsf { corner_weight: f64, center_weight: f64 },
    /// The PSF has several channels or time points.
    #[error(
        "expected a PSF of one plane or volume without channels, got shape {psf_shape:?} \
         (image shape {image_shape:?})"
    )]
    MultiFramePsf { psf_shape: Vec<usize>, image_shape: Vec<usize> },
    /// The PSF and the image have different numbers of spatial axes.
    #[error(
        "PSF shape {psf_shape:?} does not match image shape {image_shape:?}: the PSF has \
         {psf_axis_count} spatial axes and the image has {image_axis_count}; change the PSF or \
         set `axes`"
    )]
    PsfAxisCountMismatch {
        psf_shape: Vec<usize>,
        image_shape: Vec<usize>,
        psf_axis_count: usize,
        image_axis_count: usize,
    },
    /// The PSF and the image have different voxel sizes.
    #[error("the PSF's voxel size is {ratio:.2} times the image's; resample the PSF")]
    PsfVoxelSizeMismatch { ratio: f64 },
    /// The PSF of an objective needs the voxel size in a unit of length.
    #[error(
        "the image has no voxel size with a unit along {axis}, which the PSF of an objective needs; \
         set `voxel_size`"
    )]
    MissingVoxelSize { axis: char },
    /// A Gaussian PSF has neither one FWHM nor one per axis.
    #[error("expected 1 FWHM, or {axis_count} for the image's {axis_count} axes, got {fwhm_count}")]
    FwhmCountMismatch { fwhm_count: usize, axis_count: usize },
    /// A Gaussian PSF is wider than half of the image. `unit` is empty if the image has none.
    #[error(
        "an FWHM of {fwhm_voxels:.1?} voxels exceeds half of the image size {grid}; the FWHM is \
         in the unit of the voxel size, {spacing:?} {unit}"
    )]
    FwhmTooLarge { fwhm_voxels: [f64; 3], grid: Grid, spacing: [f64; 3], unit: String },

    /// Every imaginary part of the k-space is 0.
    #[error(
        "the k-space is real-valued (every imaginary part is 0), so its phase is lost; \
         supply the complex samples"
    )]
    RealValuedKspace,
    /// A frame of the k-space has no sampled position.
    #[error("frame {frame_index} of the k-space is all zeros")]
    EmptyKspaceFrame { frame_index: usize },
    /// The sensitivity maps and the k-space have different shapes.
    #[error("sensitivity map shape {maps_shape:?} differs from k-space shape {kspace_shape:?}")]
    MapsShapeMismatch { maps_shape: Vec<usize>, kspace_shape: Vec<usize> },
    /// An unnamed axis has no energy peak, so it probably indexes coils or slices.
    #[error(
        "axis {axis} of shape {shape:?} has no energy peak, so it is not a k-space axis; set \
         `axes`: C for coils, Q for separate slices, and X, Y and Z for k-space"
    )]
    NonKspaceAxis { axis: usize, shape: Vec<usize> },

    /// The center of k-space is not fully sampled, so coil maps cannot be estimated.
    #[error(
        "the fully sampled center of k-space has only {region} samples, and estimating the coil maps \
         takes {min_size} per axis; supply `maps`"
    )]
    MissingCalibrationRegion { region: Grid, min_size: usize },
    /// A trajectory has no axis of coordinates.
    #[error(
        "expected a trajectory whose last or first axis has 2 or 3 coordinates, got shape {shape:?}"
    )]
    InvalidTrajectoryShape { shape: Vec<usize> },
    /// A trajectory is in cycles or radians per voxel, so it does not determine the image size.
    #[error(
        "the trajectory reaches only {max_extent:.3}, so it is not in cycles per field of view; \
         specify the image size"
    )]
    NormalizedTrajectory { max_extent: f32 },
    /// A trajectory has frequencies that the image cannot represent.
    #[error(
        "the trajectory reaches {extents:.1?} cycles per field of view along x, y and z, which is \
         over half of the image size {grid}"
    )]
    TrajectoryExceedsGrid { extents: [f32; 3], grid: Grid },
    /// The k-space does not have one value per sample of the trajectory and coil.
    #[error(
        "expected k-space of the trajectory's shape {sample_shape:?}, optionally with coils first or \
         last, got {kspace_shape:?}"
    )]
    TrajectoryShapeMismatch { sample_shape: Vec<usize>, kspace_shape: Vec<usize> },

    /// A token of an angle list is not a finite number. Lines are numbered from 1.
    #[error(
        "line {line_number}: invalid angle {token:?}; expected numbers, or one range such as 0:180"
    )]
    InvalidAngleToken { line_number: usize, token: String },
    /// The text of an angle list contains no number.
    #[error("the angle list is empty")]
    EmptyAngleList,
    /// An angle is NaN or infinite.
    #[error("`angles` must be finite, got {angle} at index {index}")]
    NonFiniteAngle { index: usize, angle: f64 },
    /// The number of angles differs from the number of views.
    #[error(
        "got {angle_count} angles for a sinogram of {view_count} views; expected one angle per view"
    )]
    AngleCountMismatch { angle_count: usize, view_count: usize },
    /// The angles span so few degrees that they are probably in radians.
    #[error("the angles span only {span_degrees:.3} degrees; if they are in radians, convert them")]
    AngleSpanTooSmall { span_degrees: f64 },
    /// There is no view, or more than the projector supports.
    #[error("expected 1 to {max_count} views, got {view_count}")]
    UnsupportedViewCount { view_count: usize, max_count: usize },
    /// There are more detectors than the projector supports.
    #[error("expected at most {max_count} detectors, got {detector_count}")]
    TooManyDetectors { detector_count: usize, max_count: usize },
    /// No sample of a sinogram is usable.
    #[error(
        "frame {frame_index} of the sinogram has no valid sample: each is NaN or infinite, or its \
         flat field does not exceed its dark field"
    )]
    NoValidProjections { frame_index: usize },
    /// The sinogram is brightest in the air beside the object.
    #[error(
        "the sinogram is highest at both ends of the detector, so it holds transmitted intensities \
         and not line integrals; supply `flats`"
    )]
    UncorrectedCounts,
    /// The rays of a divergent beam match only in the mirrored geometry.
    #[error(
        "opposite rays match only if either the rotation or the detector runs the other way, and the \
         two give mirrored images; negate the `angles`, as in 0:-360, or reverse the detector axis"
    )]
    ReversedFanBeam,
    /// Dark fields were given without flat fields.
    #[error("`darks` requires `flats`")]
    DarksWithoutFlats,
    /// Flat or dark fields do not match the detector of the projections.
    #[error(
        "the {array_name} have shape {shape:?}; expected that of the projections, {projection_shape:?} \
         in layout {layout}, with any length of the angle axis or without it"
    )]
    FieldShapeMismatch {
        array_name: &'static str,
        shape: Vec<usize>,
        projection_shape: Vec<usize>,
        layout: String,
    },
    /// The fan angle exceeds what the projector supports.
    #[error(
        "the source is {distance:.1} detector pitches from the detector, less than its width of \
         {detector_count}; check that `pitch` has the unit of the distances"
    )]
    SourceTooNear { distance: f64, detector_count: usize },
    /// The sinogram has fewer than two spatial axes.
    #[error("expected a sinogram with a detector axis and an angle axis, got shape {shape:?}")]
    TooFewSinogramAxes { shape: Vec<usize> },
    /// A sinogram layout is not a permutation of `da` or `das`.
    #[error(
        "expected d (detectors), a (angles) and for a volume s (slices), in axis order, got {layout:?}"
    )]
    InvalidSinogramLayout { layout: String },
    /// A sinogram layout has the wrong number of axes.
    #[error("layout {layout} does not match sinogram shape {shape:?}")]
    SinogramLayoutMismatch { layout: String, shape: Vec<usize> },
    /// The samples contradict the default layout, and two other layouts fit them similarly well.
    #[error(
        "the layout of sinogram shape {shape:?} is not {default_layout} (d: detectors, a: angles, \
         s: slices) but may be {} or {}; specify the layout",
        candidates[0],
        candidates[1]
    )]
    AmbiguousSinogramLayout {
        shape: Vec<usize>,
        default_layout: &'static str,
        candidates: [&'static str; 2],
    },
    /// The requested slice is empty, or larger than the detector row.
    #[error(
        "slice size {width}x{height} is out of range: expected 1 to {detector_count} pixels per \
         axis, the sinogram's detector count"
    )]
    SliceSizeOutOfRange { width: usize, height: usize, detector_count: usize },
    /// The slices to project are not square, or larger than the projector supports.
    #[error("expected square slices at most {max_width} pixels wide, got {width}x{height}")]
    UnsupportedSliceShape { width: usize, height: usize, max_width: usize },
}

impl ReconstructError {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}
