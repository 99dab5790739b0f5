//! Groups the frames of an image into the windows that are denoised jointly.

use std::ops::Range;

use crate::io::Header;
use crate::io::axes::ImageAxis;

/// Bounds the cost of the temporal covariance per sample, so that time is linear in the length.
const MAX_WINDOW_LENGTH: usize = 512;
/// Bounds the memory. The samples of all interleaved channels count.
const MAX_WINDOW_SAMPLE_COUNT: usize = 1 << 27;
/// The part of that bound which is reserved for the working copies of one frame.
const WORKING_FRAME_COUNT: usize = 3;
/// If the memory bound leaves shorter windows than this, frames are denoised independently.
const MIN_WINDOW_LENGTH: usize = 4;

/// The series of an image, which lie along its time axis or else along its first unnamed axis.
/// Each index along the remaining non-spatial axes, such as a channel, has its own series.
#[derive(Clone, Copy, Debug)]
pub struct SeriesLayout {
    /// The index of the series axis in the image's shape. `None` for independent frames.
    pub axis_index: Option<usize>,
    /// The distance, in frames, between consecutive frames of a series.
    stride: usize,
    /// The number of frames in a series.
    pub length: usize,
    window_count: usize,
}

/// Consecutive frames of one series.
#[derive(Clone, Debug)]
pub struct Window {
    pub frame_indices: Vec<usize>,
    pub series_index: usize,
}

impl SeriesLayout {
    /// The layout in which each frame is its own series.
    pub const INDEPENDENT: Self = Self { axis_index: None, stride: 1, length: 1, window_count: 1 };

    pub fn from_header(header: &Header) -> Self {
        let (shape, axes, order) = (header.shape(), header.layout.axes(), header.layout.order());
        let find_position = |axis| order.iter().position(|&i| axes[i] == axis && shape[i] > 1);
        let Some(position) = find_position(ImageAxis::Time).or(find_position(ImageAxis::Other))
        else {
            return Self::INDEPENDENT;
        };
        let sample_stride: usize = order[..position].iter().map(|&index| shape[index]).product();
        let length = shape[order[position]];
        let max_length = (MAX_WINDOW_SAMPLE_COUNT / sample_stride)
            .saturating_sub(WORKING_FRAME_COUNT)
            .min(MAX_WINDOW_LENGTH);
        if max_length < MIN_WINDOW_LENGTH.min(length) {
            return Self::INDEPENDENT;
        }
        Self {
            axis_index: Some(order[position]),
            stride: sample_stride / header.grid().voxel_count(),
            length,
            window_count: length.div_ceil(max_length),
        }
    }

    /// Iterates over the windows of one series, as ranges along the series axis.
    pub fn iter_window_ranges(self) -> impl Iterator<Item = Range<usize>> {
        let get_start = move |window_index: usize| window_index * self.length / self.window_count;
        (0..self.window_count).map(move |index| get_start(index)..get_start(index + 1))
    }

    /// Counts the consecutive frames from `start_index` that hold one window of each interleaved
    /// series. `start_index` is 0, or the end of such a group of frames.
    pub fn count_interleaved_frames(self, start_index: usize) -> usize {
        let start = start_index / self.stride % self.length;
        let window_index = (start * self.window_count).div_ceil(self.length);
        ((window_index + 1) * self.length / self.window_count - start) * self.stride
    }

    /// Lists the windows in the frames that [`Self::count_interleaved_frames`] counts.
    pub fn list_windows(self, start_index: usize) -> Vec<Window> {
        let length = self.count_interleaved_frames(start_index) / self.stride;
        let outer_index = start_index / self.stride / self.length;
        let build_window = |offset: usize| Window {
            frame_indices: (start_index + offset..).step_by(self.stride).take(length).collect(),
            series_index: outer_index * self.stride + offset,
        };
        (0..self.stride).map(build_window).collect()
    }

    /// Iterates over all windows of an image with `frame_count` frames.
    pub fn iter_windows(self, frame_count: usize) -> impl Iterator<Item = Window> {
        let series_starts = (0..frame_count).step_by(self.stride * self.length);
        series_starts.flat_map(move |series_start| {
            self.iter_window_ranges()
                .flat_map(move |range| self.list_windows(series_start + range.start * self.stride))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_cover_each_frame_once_and_stay_within_their_series() {
        for (stride, length, window_count) in [(1, 7, 1), (3, 10, 3), (2, 1025, 3)] {
            let layout = SeriesLayout { axis_index: Some(0), stride, length, window_count };
            let mut visit_counts = vec![0; 2 * stride * length];
            for window in layout.iter_windows(visit_counts.len()) {
                for index in window.frame_indices {
                    visit_counts[index] += 1;
                    let expected = index / (stride * length) * stride + index % stride;
                    assert_eq!(window.series_index, expected);
                }
            }
            assert!(visit_counts.iter().all(|&count| count == 1));
        }
    }
}
