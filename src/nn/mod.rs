//! Network architectures, their weights, and model files.

mod archive;
pub(crate) mod correction;
pub(crate) mod estimator;
mod network;
mod onnx;
mod segmenter;

use std::path::Path;
use std::sync::LazyLock;

use pgdl_core::ensure;
use serde::{Deserialize, Serialize};

pub(crate) use self::archive::ModelArchive;
pub use self::archive::WeightDtype;
pub(crate) use self::network::NetworkGraph;
pub use self::network::{ConvLayer, NORMALIZED_NOISE_SIGMA, Network};
pub(crate) use self::segmenter::{BOUNDARY_CHANNEL, FIRST_FLOW_CHANNEL, OBJECT_CHANNEL};
use crate::Result;
use crate::backend::Program;
use crate::error::ModelError;
use crate::io::Output;
use crate::random::SeededRng;

macro_rules! load_embedded_model {
    ($name:literal) => {{
        static MODEL: LazyLock<Model> = LazyLock::new(|| {
            let bytes = include_bytes!(concat!("../../assets/models/", $name, ".safetensors"));
            let model = ModelArchive::from_bytes(bytes)
                .and_then(|mut archive| Model::from_archive(&mut archive));
            model.expect("embedded models are valid")
        });
        &MODEL
    }};
}

/// A network with its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    network: Network,
    pub(crate) weight_dtype: WeightDtype,
    /// One matrix per layer, in the layout of [`Conv`](crate::graph::Conv).
    pub(crate) weights: Vec<Vec<f32>>,
    pub(crate) recipe: Option<String>,
    /// The recipes of the models from which this one was fine-tuned, oldest first.
    pub(crate) earlier_recipes: Vec<String>,
    pub(crate) capabilities: ModelCapabilities,
}

/// What a model was trained on besides white noise, which determines how it must be applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ModelCapabilities {
    /// Whether it is a restoration model, whose corrections may be far larger than the noise.
    #[serde(rename = "restores")]
    pub is_restoration_model: bool,
    /// Whether it was trained on images without noise whitening.
    #[serde(default, rename = "is_raw")]
    pub skips_whitening: bool,
    /// Whether it was trained on a kind of noise whose sigma cannot be estimated.
    pub needs_sigma: bool,
    /// Whether it inpaints missing voxels, which its input holds as the image mean.
    #[serde(rename = "fills_gaps")]
    pub inpaints_missing_voxels: bool,
}

impl Model {
    /// Creates an untrained model from `seed`. The output layers are 0, so a denoiser returns its
    /// input.
    pub fn new(network: Network, seed: u64) -> Result<Self> {
        Self::with_random_weights(network, seed, |layer| layer.init_gain)
    }

    /// Creates a model with zero biases and Gaussian weights, whose standard deviation is
    /// `get_gain(layer)` divided by the square root of the fan-in.
    pub(crate) fn with_random_weights(
        network: Network,
        seed: u64,
        get_gain: impl Fn(ConvLayer) -> f64,
    ) -> Result<Self> {
        let mut rng = SeededRng::new(seed, u64::MAX);
        Self::from_layer_weights(network, |_, layer| {
            let fan_in = layer.conv.tap_count() * layer.input_channel_count();
            let standard_deviation = get_gain(layer) / (fan_in as f64).sqrt();
            let weights = (0..fan_in * layer.output_channel_count())
                .map(|_| (standard_deviation * rng.sample_normal()) as f32);
            Ok(weights.chain(std::iter::repeat_n(0.0, layer.output_channel_count())).collect())
        })
    }

    /// Creates a model by calling `get_weights` with the 1-based number of each layer and the
    /// layer.
    fn from_layer_weights(
        network: Network,
        mut get_weights: impl FnMut(usize, ConvLayer) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        network.validate()?;
        let layers = (1..).zip(network.build_layers());
        let weights = layers
            .map(|(layer_number, layer)| get_weights(layer_number, layer))
            .collect::<Result<_>>()?;
        Ok(Self {
            network,
            weight_dtype: WeightDtype::F32,
            weights,
            recipe: None,
            earlier_recipes: Vec::new(),
            capabilities: ModelCapabilities::default(),
        })
    }

    /// Creates a model from arrays named `conv1.weight`, `conv1.bias` and so on, in PyTorch's
    /// layout.
    ///
    /// `read_array` receives the name and the expected shape of each array.
    pub fn from_arrays(
        network: Network,
        mut read_array: impl FnMut(&str, &[usize]) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        Self::from_layer_weights(network, |layer_number, layer| {
            read_layer_weights(layer_number, layer, &mut read_array)
        })
    }

    /// Returns the built-in denoiser for real images: 3D if `dimension_count` is 3, otherwise 2D.
    pub fn get_general_denoiser(dimension_count: usize) -> &'static Self {
        if dimension_count == 3 {
            load_embedded_model!("general3d")
        } else {
            load_embedded_model!("general2d")
        }
    }

    /// Returns the small 2D denoiser that runs the early iterations of a reconstruction.
    pub fn get_draft_denoiser() -> &'static Self {
        load_embedded_model!("draft2d")
    }

    /// Returns the built-in noise estimator, which was trained on simulated instruments.
    pub fn get_noise_estimator() -> &'static Self {
        load_embedded_model!("noise2d")
    }

    /// Returns the built-in 8-layer denoiser for the paper's phantoms: 3D if `dimension_count` is
    /// 3, otherwise 2D.
    pub fn paper(dimension_count: usize) -> &'static Self {
        if dimension_count == 3 {
            load_embedded_model!("paper3d")
        } else {
            load_embedded_model!("paper2d")
        }
    }

    /// Returns the built-in segmenter: 3D if `dimension_count` is 3, otherwise 2D.
    pub fn get_segmenter(dimension_count: usize) -> &'static Self {
        if dimension_count == 3 {
            load_embedded_model!("segment3d")
        } else {
            load_embedded_model!("segment2d")
        }
    }

    /// Returns the built-in model that removes both noise and activations, leaving the anatomy: 3D
    /// if `dimension_count` is 3, otherwise 2D.
    pub fn get_background_estimator(dimension_count: usize) -> &'static Self {
        if dimension_count == 3 {
            load_embedded_model!("background3d")
        } else {
            load_embedded_model!("background2d")
        }
    }

    /// Looks up a built-in model by `name`, such as `general3d`.
    pub fn find_built_in(name: &str) -> Option<&'static Self> {
        let (family, dimension_count) = [2, 3]
            .into_iter()
            .find_map(|count| Some((name.strip_suffix(&format!("{count}d"))?, count)))?;
        match family {
            "general" => Some(Self::get_general_denoiser(dimension_count)),
            "draft" if dimension_count == 2 => Some(Self::get_draft_denoiser()),
            "noise" if dimension_count == 2 => Some(Self::get_noise_estimator()),
            "paper" => Some(Self::paper(dimension_count)),
            "segment" => Some(Self::get_segmenter(dimension_count)),
            "background" => Some(Self::get_background_estimator(dimension_count)),
            _ => None,
        }
    }

    /// Reads a model file, or the best weights of a checkpoint.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        ModelArchive::load(path.as_ref(), |mut archive| Self::from_archive(&mut archive))
    }

    /// Writes a safetensors file with the weights, format version, architecture and recipe.
    pub fn save(&self, output: Output) -> Result<()> {
        self.to_archive().save(output, self.weight_dtype)
    }

    /// Returns the architecture.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Returns the TOML recipe with which the model was trained.
    pub fn recipe(&self) -> Option<&str> {
        self.recipe.as_deref()
    }

    /// Returns the recipes of the training runs before [`Model::recipe`], oldest first.
    pub fn earlier_recipes(&self) -> &[String] {
        &self.earlier_recipes
    }

    /// Writes the weights to `program`. `layers` must come from [`Network::add_forward_pass`].
    pub fn upload_weights(&self, program: &mut Program, layers: &[ConvLayer]) -> Result<()> {
        ensure!(
            layers.len() == self.weights.len(),
            ModelError::LayerCountMismatch { expected: self.weights.len(), actual: layers.len() }
        );
        let mut layer_weights = layers.iter().zip(&self.weights);
        Ok(layer_weights.try_for_each(|(layer, weights)| program.write(layer.weights, weights))?)
    }

    pub(crate) fn compute_checksum(&self) -> String {
        pgdl_image::compute_checksum(self.weights.iter().map(Vec::as_slice))
    }

    pub(crate) fn to_archive(&self) -> ModelArchive {
        let mut archive = ModelArchive::default();
        archive.set_metadata("network", &self.network);
        archive.set_metadata("recipe", &self.recipe);
        archive.set_metadata("earlier_recipes", &self.earlier_recipes);
        archive.set_metadata("scope", self.capabilities);
        for ((layer_number, layer), weights) in
            (1..).zip(self.network.build_layers()).zip(&self.weights)
        {
            for ((name, shape), values) in build_array_specs(layer_number, layer)
                .into_iter()
                .zip(to_pytorch_layout(layer, weights))
            {
                archive.insert_array(name, shape, values);
            }
        }
        archive
    }

    pub(crate) fn from_archive(archive: &mut ModelArchive) -> Result<Self> {
        let (network, recipe) = (archive.get_metadata("network")?, archive.get_metadata("recipe")?);
        let capabilities =
            archive.get_metadata::<Option<ModelCapabilities>>("scope")?.unwrap_or_default();
        let earlier_recipes =
            archive.get_metadata::<Option<_>>("earlier_recipes")?.unwrap_or_default();
        Ok(Self {
            recipe,
            earlier_recipes,
            capabilities,
            weight_dtype: archive.weight_dtype,
            ..Self::from_layer_weights(network, |layer_number, layer| {
                read_layer_weights(layer_number, layer, |name, shape| {
                    archive.take_array(name, shape)
                })
            })?
        })
    }
}

/// Reads the filters and bias of a layer with `read_array`, and converts them from PyTorch's
/// layout.
fn read_layer_weights(
    layer_number: usize,
    layer: ConvLayer,
    mut read_array: impl FnMut(&str, &[usize]) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let [filter_spec, bias_spec] = build_array_specs(layer_number, layer);
    let mut read_checked_array = |(name, shape): (String, Vec<usize>)| -> Result<Vec<f32>> {
        let values = read_array(&name, &shape)?;
        let element_count = values.len();
        ensure!(
            element_count == shape.iter().product::<usize>(),
            ModelError::ArrayLengthMismatch { name, shape, element_count }
        );
        Ok(values)
    };
    let (filters, bias) = (read_checked_array(filter_spec)?, read_checked_array(bias_spec)?);
    let mut weights = Vec::with_capacity(filters.len() + bias.len());
    iter_pytorch_indices(layer).for_each(|index| weights.push(filters[index]));
    weights.extend(bias);
    Ok(weights)
}

/// Builds the names and shapes that the filters and the bias of `layer` have in a file.
fn build_array_specs(layer_number: usize, layer: ConvLayer) -> [(String, Vec<usize>); 2] {
    let shape = [
        vec![layer.output_channel_count(), layer.input_channel_count()],
        vec![3; layer.conv.dimension_count()],
    ]
    .concat();
    [
        (format!("conv{layer_number}.weight"), shape),
        (format!("conv{layer_number}.bias"), vec![layer.output_channel_count()]),
    ]
}

/// Converts the `weights` of `layer` to filters and a bias in PyTorch's layout.
fn to_pytorch_layout(layer: ConvLayer, weights: &[f32]) -> [Vec<f32>; 2] {
    let (filter_weights, bias) = weights.split_at(weights.len() - layer.output_channel_count());
    let mut filters = vec![0.0; filter_weights.len()];
    iter_pytorch_indices(layer)
        .zip(filter_weights)
        .for_each(|(index, &weight)| filters[index] = weight);
    [filters, bias.to_vec()]
}

/// Iterates over the filter weights of `layer` in pgdl's order (tap, input, output), and yields the
/// index of each in PyTorch's order (output, input, tap).
fn iter_pytorch_indices(layer: ConvLayer) -> impl Iterator<Item = usize> {
    let (tap_count, input_count, output_count) =
        (layer.conv.tap_count(), layer.input_channel_count(), layer.output_channel_count());
    let rows = (0..tap_count)
        .flat_map(move |tap| (0..input_count).map(move |input| input * tap_count + tap));
    rows.flat_map(move |row| {
        (0..output_count).map(move |output| output * input_count * tap_count + row)
    })
}
