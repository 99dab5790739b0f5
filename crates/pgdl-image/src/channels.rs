//! Groups and merges the channels of an image: its color components and acquisition channels.

use std::borrow::Cow;

use crate::header::axes::ImageAxis;
use crate::header::{Header, SourceFormat};
use crate::{Image, Result};

fn is_channel_axis(axis: ImageAxis) -> bool {
    matches!(axis, ImageAxis::Sample | ImageAxis::Channel)
}

impl Image {
    /// Groups the frames by time point. Each group lists its channels in order, excluding alpha.
    pub fn group_channels(&self) -> Vec<Vec<&[f32]>> {
        let layout = self.header().without_alpha().layout;
        let mut groups = Vec::new();
        for (frame_index, frame) in self.frames().enumerate() {
            let (mut remainder, mut group_index, mut stride) = (frame_index, 0, 1);
            for &index in layout.order().iter().filter(|&&index| !layout.axes()[index].is_spatial())
            {
                let size = layout.shape()[index];
                if !is_channel_axis(layout.axes()[index]) {
                    group_index += remainder % size * stride;
                    stride *= size;
                }
                remainder /= size;
            }
            groups.resize(groups.len().max(group_index + 1), Vec::new());
            groups[group_index].push(frame);
        }
        groups
    }

    /// Returns the mean of the channels, or the image itself if it has one channel.
    pub fn average_channels(&self) -> Result<Cow<'_, Self>> {
        let groups = self.group_channels();
        if groups[0].len() == 1 {
            return Ok(Cow::Borrowed(self));
        }
        let voxel_count = self.grid().voxel_count();
        let samples = groups.iter().flat_map(|channels| {
            (0..voxel_count).map(|index| {
                let sum: f64 = channels.iter().map(|channel| f64::from(channel[index])).sum();
                (sum / channels.len() as f64) as f32
            })
        });
        let header = self.header().without_channels();
        Self::from_frames(header, samples.collect()).map(Cow::Owned)
    }
}

impl Header {
    /// Returns the header of [`Image::average_channels`] for an image with several channels.
    pub fn without_channels(&self) -> Self {
        self.without_axes(is_channel_axis)
    }

    /// Returns this header without alpha, and without the axes for which `is_removed` is true.
    pub(crate) fn without_axes(&self, is_removed: impl Fn(ImageAxis) -> bool) -> Self {
        let header = self.without_alpha();
        let layout =
            header.layout.resize_axes(|axis, size| if is_removed(axis) { 1 } else { size });
        let source_format = match &header.source_format {
            format if header.is_nifti() => format.clone(),
            _ if header.has_named_axes() => SourceFormat::Memory,
            _ => SourceFormat::Npy,
        };
        Self { layout: layout.squeeze_axes(is_removed), source_format, ..header }
    }
}
