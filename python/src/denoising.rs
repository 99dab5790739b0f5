//! Bindings for denoising an image in memory, or in chunks for Dask.

use std::path::PathBuf;

use pgdl::denoise::{
    Chunk, ChunkLayout, ChunkedDenoiser, DenoiseInput, DenoiseOptions, WindowLayout,
};
use pgdl::io::{self, Output, Overwrite};
use pgdl::noise::Noise;
use pgdl::train::Adaptation;
use pgdl::{Denoiser, Device, Image, ModelChoice};
use pyo3::prelude::*;

use crate::conversion::{
    ArrayInfoArgument, NativeImage, PackedArray, Serialized, decode_optional, parse_choice,
};
use crate::error::Result;
use crate::jobs::{JobContext, OnInterrupt, run_job};

/// The attributes of `_denoising.DenoiseSettings`, before parsing. They are extracted by name, so
/// that a `TypeError` names the keyword.
#[derive(FromPyObject)]
struct DenoiseKeywords {
    sigma: Option<f64>,
    noise: String,
    independent_frames: bool,
    model: PathBuf,
    precision: Option<String>,
    memory: Option<u32>,
    device: String,
}

/// The keywords of `pgdl.denoise` that apply to whole images and to chunks.
pub struct DenoiseSettings {
    options: DenoiseOptions,
    model: PathBuf,
    device: String,
}

impl FromPyObject<'_, '_> for DenoiseSettings {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let DenoiseKeywords { sigma, noise, independent_frames, model, precision, memory, device } =
            object.extract()?;
        let options = DenoiseOptions {
            sigma,
            independent_frames,
            noise: parse_choice("noise", &noise)?,
            precision: precision.map(|name| parse_choice("precision", &name)).transpose()?,
            memory_budget_bytes: memory.map(|mebibytes| (mebibytes as usize) << 20),
            ..DenoiseOptions::default()
        };
        Ok(Self { options, model, device })
    }
}

impl DenoiseSettings {
    /// Loads the model, and builds the library's options with that model and `mask`.
    fn build_options(&self, mask: Option<Image>) -> Result<DenoiseOptions> {
        let model = ModelChoice::from_name_or_path(&self.model)?;
        Ok(DenoiseOptions { model, mask, ..self.options.clone() })
    }

    /// Configures the cached denoiser of `context` with these settings and `mask`.
    fn prepare_denoiser<'a>(
        &self,
        context: &'a mut JobContext,
        mask: Option<Image>,
    ) -> Result<&'a mut Denoiser> {
        context.prepare_denoiser(&self.device, self.build_options(mask)?)
    }
}

/// The imaginary part or the phase of an image, from `_denoising.ComplexPart`.
#[derive(FromPyObject)]
pub struct ComplexPart {
    values: PackedArray,
    is_phase: bool,
}

/// Denoises `image`, which is the real part or the magnitude if there is a `complex_part`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they mirror the keywords of `pgdl.denoise`")]
pub fn denoise(
    py: Python,
    image: PackedArray,
    mask: Option<PackedArray>,
    noise_map: Option<PackedArray>,
    mut settings: DenoiseSettings,
    adapt: bool,
    save_noise_map: Option<PathBuf>,
    complex_part: Option<ComplexPart>,
) -> PyResult<NativeImage> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        let noise_map_output =
            save_noise_map.map(|path| Output::new(path, Overwrite::Refuse)).transpose()?;
        settings.options.noise_map = decode_optional(noise_map)?;
        let image = image.decode_and_log_axes()?;
        let input = match complex_part {
            None => image.into(),
            Some(ComplexPart { values, is_phase: true }) => {
                DenoiseInput::from_magnitude_and_phase(&image, &values.decode()?)?
            }
            Some(ComplexPart { values, is_phase: false }) => {
                DenoiseInput::from_complex_parts(image, &values.decode()?)?
            }
        };
        let denoiser = settings.prepare_denoiser(context, decode_optional(mask)?)?;
        let (image, mut complex_denoiser) = (input.real(), input.build_denoiser(denoiser));
        let denoiser = complex_denoiser.as_mut().unwrap_or(denoiser);
        if let Some(output) = noise_map_output {
            io::write(&denoiser.estimate_noise_map(image)?, output)?;
        }
        let adaptation =
            adapt.then(|| Adaptation::new(denoiser, image, None, |_| ())).transpose()?;
        let mut adapted_denoiser = adaptation
            .inspect(|adaptation| log::info!("{adaptation}"))
            .and_then(|adaptation| adaptation.build_denoiser(denoiser));
        let denoised =
            adapted_denoiser.as_mut().unwrap_or(denoiser).denoise_input(&input, |_| ())?;
        match Noise::find_max_sigma(&denoised.noise) {
            Some(noise) => log::info!("{}, {noise}", image.grid()),
            None if settings.options.sigma.is_some() => {}
            None => log::warn!("the image is unchanged: no noise could be measured; pass `sigma`"),
        }
        Ok(NativeImage(denoised.image))
    })
}

/// Computes the halo, alignment and excerpt indices for the array that `full_info` describes, and
/// the windows of its series.
///
/// Runs on the CPU, so that the client of a Dask cluster needs no GPU.
#[pyfunction]
pub fn compute_chunk_layout(
    py: Python,
    full_info: ArrayInfoArgument,
    settings: DenoiseSettings,
) -> PyResult<Serialized<(ChunkLayout, Option<WindowLayout>)>> {
    run_job(py, OnInterrupt::RaiseImmediately, move |_| {
        let mut denoiser = Denoiser::new(&Device::cpu(), settings.build_options(None)?);
        let header = full_info.0.to_header()?;
        let windows = denoiser.compute_window_layout(&header);
        Ok(Serialized((
            ChunkedDenoiser::new(&mut denoiser, header).compute_chunk_layout()?,
            windows,
        )))
    })
}

/// Estimates the noise model of a series from its `first_window`, encoded for
/// [`denoise_later_window`].
#[pyfunction]
pub fn estimate_series_model(
    py: Python,
    first_window: PackedArray,
    mask: Option<PackedArray>,
    noise_map: Option<PackedArray>,
    mut settings: DenoiseSettings,
) -> PyResult<Vec<u8>> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        settings.options.noise_map = decode_optional(noise_map)?;
        let denoiser = settings.prepare_denoiser(context, decode_optional(mask)?)?;
        Ok(denoiser.estimate_series_model(&first_window.decode()?)?)
    })
}

/// Denoises `window` with the `series_model` of its first window.
#[pyfunction]
pub fn denoise_later_window(
    py: Python,
    window: PackedArray,
    mask: Option<PackedArray>,
    noise_map: Option<PackedArray>,
    mut settings: DenoiseSettings,
    series_model: Vec<u8>,
) -> PyResult<NativeImage> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        settings.options.noise_map = decode_optional(noise_map)?;
        let denoiser = settings.prepare_denoiser(context, decode_optional(mask)?)?;
        Ok(NativeImage(denoiser.denoise_later_window(&window.decode()?, &series_model)?))
    })
}

/// Computes the noise statistics of one frame from its `excerpt`, encoded for [`denoise_chunk`].
#[pyfunction]
pub fn compute_excerpt_statistics(
    py: Python,
    full_info: ArrayInfoArgument,
    excerpt: PackedArray,
    mask: Option<PackedArray>,
    noise_map: Option<PackedArray>,
    settings: DenoiseSettings,
) -> PyResult<Vec<u8>> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        let denoiser = settings.prepare_denoiser(context, None)?;
        Ok(ChunkedDenoiser::new(denoiser, full_info.0.to_header()?).compute_excerpt_statistics(
            &excerpt.decode()?,
            decode_optional(mask)?.as_ref(),
            decode_optional(noise_map)?.as_ref(),
        )?)
    })
}

/// The fields of a [`Chunk`], from `_chunks.PackedChunk`.
#[derive(FromPyObject)]
pub struct PackedChunk {
    image: PackedArray,
    mask: Option<PackedArray>,
    noise_map: Option<PackedArray>,
    origin: Vec<usize>,
    /// The start and end index along each axis, relative to `origin`.
    output_region: Vec<(usize, usize)>,
}

/// Denoises `chunk` with the `statistics` of its frame. The result has the shape of the chunk, but
/// is valid only in the chunk's output region.
#[pyfunction]
pub fn denoise_chunk(
    py: Python,
    full_info: ArrayInfoArgument,
    statistics: Vec<u8>,
    chunk: PackedChunk,
    settings: DenoiseSettings,
) -> PyResult<NativeImage> {
    run_job(py, OnInterrupt::RaiseImmediately, move |context| {
        let image = chunk.image.decode()?;
        let (mask, noise_map) = (decode_optional(chunk.mask)?, decode_optional(chunk.noise_map)?);
        let output_region: Vec<_> =
            chunk.output_region.into_iter().map(|(start, end)| start..end).collect();
        let decoded_chunk = Chunk {
            image: &image,
            mask: mask.as_ref(),
            noise_map: noise_map.as_ref(),
            origin: &chunk.origin,
            output_region: &output_region,
        };
        let denoiser = settings.prepare_denoiser(context, None)?;
        let mut chunked_denoiser = ChunkedDenoiser::new(denoiser, full_info.0.to_header()?);
        Ok(NativeImage(chunked_denoiser.denoise_chunk(&statistics, &decoded_chunk)?))
    })
}
