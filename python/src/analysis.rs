//! Bindings for segmentation, activation detection and image quality metrics.

use std::path::PathBuf;

use pgdl::Model;
use pgdl::analysis::{
    self, FrameDetections, LocateOptions, QualityMetrics, SegmentOptions, SegmentedObject,
};
use pyo3::prelude::*;

use crate::conversion::{NativeImage, PackedArray, Serialized, decode_optional, parse_choice};
use crate::jobs::{OnInterrupt, run_job};

/// Segments `image`. Returns the labels, the boundary probabilities and the measured objects.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they mirror the Python keywords")]
pub fn segment(
    py: Python,
    image: PackedArray,
    mask: Option<PackedArray>,
    model: Option<PathBuf>,
    diameter: Option<f64>,
    shrink: Option<usize>,
    min_size: usize,
    channel: Option<usize>,
    device: String,
) -> PyResult<(NativeImage, NativeImage, Serialized<Vec<SegmentedObject>>)> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        let mut options = SegmentOptions::default();
        options.mask = decode_optional(mask)?;
        options.model = model.map(Model::load).transpose()?;
        (options.diameter, options.shrink) = (diameter, shrink);
        (options.min_size, options.channel) = (Some(min_size), channel);
        let device = context.open_device(&device)?;
        let segmentation = analysis::segment(&device, &image.decode_and_log_axes()?, &options)?;
        Ok((
            NativeImage(segmentation.labels),
            NativeImage(segmentation.boundaries),
            Serialized(segmentation.objects),
        ))
    })
}

/// The options of `locate`, from the dict that `_analysis.locate` builds.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct LocateKeywords {
    rate: f64,
    sigma: Option<f64>,
    kind: String,
    threshold: Option<f64>,
    min_size: Option<usize>,
    dof: Option<f64>,
}

/// Detects the activations in each frame of `image`.
#[pyfunction]
pub fn locate(
    py: Python,
    image: PackedArray,
    mask: Option<PackedArray>,
    keywords: LocateKeywords,
    device: String,
) -> PyResult<Serialized<Vec<FrameDetections>>> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        let LocateKeywords { rate, sigma, kind, threshold, min_size, dof } = keywords;
        let mut options = LocateOptions::default();
        (options.mask, options.rate, options.sigma) = (decode_optional(mask)?, rate, sigma);
        options.kind = parse_choice("kind", &kind)?;
        (options.threshold, options.min_size, options.dof) = (threshold, min_size, dof);
        let device = context.open_device(&device)?;
        Ok(Serialized(analysis::locate(&device, &image.decode_and_log_axes()?, &options)?))
    })
}

/// Computes the RMSE, PSNR and SSIM of `test` against `reference`.
#[pyfunction]
pub fn compute_metrics(
    py: Python,
    reference: PackedArray,
    test: PackedArray,
    data_range: Option<f64>,
    mask: Option<PackedArray>,
    device: String,
) -> PyResult<Serialized<QualityMetrics>> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        let (reference, test, mask) = (reference.decode()?, test.decode()?, decode_optional(mask)?);
        let device = context.open_device(&device)?;
        let metrics = analysis::compute_masked_metrics(
            &device,
            &reference,
            &test,
            data_range,
            mask.as_ref(),
        )?;
        Ok(Serialized(metrics))
    })
}
