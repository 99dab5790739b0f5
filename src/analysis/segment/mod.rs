//! Instance segmentation with a network, and measurement of the objects in the raw data.

mod contact;
mod field;
mod flow;
mod frame;
mod input;
mod instances;
mod measure;
mod merging;
mod prediction;
mod predictor;
mod pyramid;
mod shape;
mod watershed;

use pgdl_core::{ensure, ensure_memory};
use rayon::prelude::*;
use serde::Serialize;

pub use self::field::FieldClass;
pub(crate) use self::flow::RegionMoments;
use self::frame::{FrameLabels, FrameSegmenter};
pub(crate) use self::input::{InputNormalization, preprocess_segmenter_input};
use self::instances::renumber_objects;
use self::measure::LabelledFrame;
pub use self::measure::{ObjectIntensity, SegmentedObject};
use self::prediction::compute_sigmoid;
use self::pyramid::ScaleChoice;
pub use self::shape::ShapeClass;
use super::coordinates::CoordinateSystem;
use crate::error::AnalysisError;
use crate::inference::SliceLayout;
use crate::{Device, Error, Image, Model, Result};

/// In voxels, for a 2D and a 3D network: the size to which a given diameter is scaled.
const NETWORK_DIAMETERS: [f64; 2] = [22.0, 14.0];
/// The smallest and the largest downsampling factor.
const FACTOR_RANGE: [f64; 2] = [0.5, 256.0];
const DEFAULT_MIN_SIZE: usize = 5;
/// Labels are stored as `f32`, which represents every integer up to this value exactly.
const MAX_OBJECT_COUNT: usize = 1 << 24;

/// Options of [`segment`]. The defaults need no tuning.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SegmentOptions {
    /// A custom segmenter. Defaults to the built-in one.
    pub model: Option<Model>,
    /// Voxels where the mask is zero are ignored, and belong to no object.
    pub mask: Option<Image>,
    /// The typical diameter of the objects, in world units. The image is rescaled to suit it. By
    /// default, the built-in model finds the scale of each object.
    pub diameter: Option<f64>,
    /// The downsampling factor of the network's input, from 1 to 256, as an alternative to
    /// `diameter`. For a custom model it defaults to 1.
    pub shrink: Option<usize>,
    /// Objects with fewer voxels are dropped. Defaults to 5.
    pub min_size: Option<usize>,
    /// The zero-based index of the channel to segment. Defaults to the mean of all channels.
    pub channel: Option<usize>,
}

impl SegmentOptions {
    fn validate(&self, channel_count: usize) -> Result<()> {
        let Self { diameter, shrink, channel, .. } = *self;
        ensure!(diameter.is_none() || shrink.is_none(), AnalysisError::DiameterWithShrink);
        if let Some(shrink) = shrink {
            ensure!(
                (1..=256).contains(&shrink),
                Error::from_parameter("shrink", "1 to 256", shrink)
            );
        }
        if let Some(diameter) = diameter {
            let is_valid = diameter.is_finite() && diameter > 0.0;
            ensure!(is_valid, Error::from_parameter("diameter", "a positive number", diameter));
        }
        if let Some(channel) = channel {
            ensure!(
                channel < channel_count,
                AnalysisError::ChannelOutOfRange { channel, channel_count }
            );
        }
        Ok(())
    }

    /// `min_spacing` is the smallest voxel size that the network of `dimension_count` axes sees.
    fn select_scale(&self, dimension_count: usize, min_spacing: f64) -> Result<ScaleChoice> {
        let Some(diameter) = self.diameter else {
            let shrink = self.shrink.or(self.model.as_ref().map(|_| 1));
            return Ok(shrink.map_or(ScaleChoice::PerObject, ScaleChoice::Shrink));
        };
        ensure!(
            diameter >= min_spacing,
            AnalysisError::DiameterBelowVoxelSize { diameter, voxel_size: min_spacing }
        );
        let factor = diameter / min_spacing / NETWORK_DIAMETERS[dimension_count - 2];
        Ok(ScaleChoice::Factor(factor.clamp(FACTOR_RANGE[0], FACTOR_RANGE[1])))
    }
}

/// The result of [`segment`].
#[derive(Clone, Debug, Serialize)]
pub struct Segmentation {
    /// Each voxel's object label, or 0 for the background. It has no channel axis, and its labels
    /// are unique across frames.
    #[serde(skip)]
    pub labels: Image,
    /// The probability that each voxel lies on a boundary.
    #[serde(skip)]
    pub boundaries: Image,
    /// The objects in label order: by frame, and then by decreasing size.
    pub objects: Vec<SegmentedObject>,
    /// For each frame, the downsampling factor at which most of the foreground was segmented.
    pub shrink: Vec<usize>,
}

/// Segments and measures the objects in each time point of `image`.
///
/// ```
/// use pgdl::analysis::{ShapeClass, segment};
/// use pgdl::phantom::{Scenario, simulate};
/// use pgdl::{Device, Grid};
///
/// let (device, grid) = (Device::cpu(), Grid::plane(128, 128));
/// let phantom = simulate(&device, &Scenario::Sizes.scene(grid, 1), grid, 0.05, 1)?;
/// let segmentation = segment(&device, &phantom.noisy, &Default::default())?;
/// assert_eq!(segmentation.objects[0].shape, ShapeClass::Circular);
/// # Ok::<(), pgdl::Error>(())
/// ```
pub fn segment(device: &Device, image: &Image, options: &SegmentOptions) -> Result<Segmentation> {
    image.header().validate_not_indexed()?;
    let channel_groups = image.group_channels();
    options.validate(channel_groups[0].len())?;
    let (grid, coordinate_system) = (image.grid(), CoordinateSystem::from_image(image));
    let mut slice_layout = SliceLayout::from_header(image.header());
    let model = options
        .model
        .as_ref()
        .unwrap_or_else(|| Model::get_segmenter(slice_layout.dimension_count()));
    ensure!(model.network().is_segmenter(), AnalysisError::NotSegmenter);
    if model.network().dimensions() == 3 {
        slice_layout = SliceLayout::from_volume_grid(grid);
        ensure!(grid.sizes().iter().all(|&size| size > 1), AnalysisError::VolumeRequired { grid });
    }
    ensure_memory(3 * size_of_val(image.samples()))?;
    let merged = image.average_channels()?;
    let mask = options.mask.as_ref().map(Image::average_channels).transpose()?;
    let mask = mask.as_ref().map(|mask| mask.align_mask_to(merged.header())).transpose()?;
    let mut segmenter = FrameSegmenter::new(device, model, slice_layout, image.spacing());
    let scale = options.select_scale(model.network().dimensions(), segmenter.get_min_spacing())?;

    let (mut labels, mut boundaries, mut objects, mut shrink) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (frame_index, (mean, channels)) in merged.frames().zip(channel_groups).enumerate() {
        let mask_frame = mask.as_ref().map(|mask| mask.get_broadcast_frame(frame_index));
        let preprocess = |frame: &[f32]| preprocess_segmenter_input(frame, grid, mask_frame);
        let values = preprocess(options.channel.map_or(mean, |channel| channels[channel]));
        let FrameLabels {
            labels: mut frame_labels,
            object_logits,
            boundary_logits,
            shrink: frame_shrink,
        } = segmenter.segment_frame(&values, scale)?;
        let object_voxels =
            renumber_objects(&mut frame_labels, options.min_size.unwrap_or(DEFAULT_MIN_SIZE));
        let (label_offset, object_count) = (objects.len(), objects.len() + object_voxels.len());
        ensure!(
            object_count <= MAX_OBJECT_COUNT,
            AnalysisError::TooManyObjects { object_count, max_count: MAX_OBJECT_COUNT }
        );
        let measured_channels = channels.iter().filter(|_| channels.len() > 1);
        let frame = LabelledFrame {
            frame_index,
            coordinate_system: &coordinate_system,
            labels: &frame_labels,
            object_logits: &object_logits,
            values: &values,
            channels: &measured_channels.map(|channel| preprocess(channel)).collect::<Vec<_>>(),
        };
        let numbered_objects = object_voxels.par_iter().enumerate();
        objects.par_extend(
            numbered_objects
                .map(|(index, voxels)| frame.measure_object(voxels, label_offset + index + 1)),
        );
        let offset_label =
            |&label: &u32| if label == 0 { 0.0 } else { (label_offset + label as usize) as f32 };
        labels.extend(frame_labels.iter().map(offset_label));
        boundaries.extend(boundary_logits.into_iter().map(compute_sigmoid));
        shrink.push(frame_shrink);
    }
    let settings = serde_json::json!({
        "model": options.model.as_ref().map_or("segment".into(), |model| format!("weights {}", model.compute_checksum())),
        "diameter": options.diameter,
        "shrink": options.shrink,
        "min_size": options.min_size,
        "channel": options.channel,
        "mask": options.mask.as_ref().map(Image::compute_checksum),
    });
    let [labels, boundaries] = [labels, boundaries].map(|samples| {
        let mut output = merged.with_derived_samples(samples)?;
        output.append_history("segment", settings.clone());
        Ok::<_, Error>(output)
    });
    Ok(Segmentation { labels: labels?, boundaries: boundaries?, objects, shrink })
}
