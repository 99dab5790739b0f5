//! Multidimensional Fourier transforms and filters, as graph nodes.

use std::sync::Arc;

use num_complex::Complex32;

use super::operator::run_graph;
use crate::graph::{Fft, Graph, Shape, Tensor};
use crate::{Device, Grid, Result};

/// Returns the smallest length from `min_length` on that transforms quickly: 1, or a multiple of 4
/// with no prime factor above 7.
pub fn find_fast_length(min_length: usize) -> usize {
    let remove_factor = |mut number: usize, prime: usize| {
        while number.is_multiple_of(prime) {
            number /= prime;
        }
        number
    };
    let is_fast = |&length: &usize| {
        length == 1 || length % 4 == 0 && [2, 3, 5, 7].into_iter().fold(length, remove_factor) == 1
    };
    (min_length..).find(is_fast).expect("every power of two from 4 on is a fast length")
}

/// Adds the orthonormal FFT of the complex `values` with `periods`, whose result covers `grid`. Both
/// have their origin at index `size / 2`. If the three grids are equal, this is NumPy's
/// `fftshift(fftn(ifftshift(x), norm="ortho"))`.
pub fn add_centered_fft(
    graph: &mut Graph,
    values: Tensor,
    [periods, grid]: [Grid; 2],
    is_inverse: bool,
) -> Tensor {
    (0..3).filter(|&axis| periods.sizes()[axis] > 1).fold(values, |values, axis| {
        let sizes = [values.shape().grid, grid].map(|grid| grid.sizes()[axis]);
        let fft = Fft {
            axis,
            length: periods.sizes()[axis],
            is_inverse,
            origins: sizes.map(|size| size / 2),
        };
        graph.fft(values, fft, sizes[1], 2)
    })
}

/// The periods of the FFT of a real image, which is padded with zeros to fill them. An axis of period
/// 1 is not transformed. The spectrum has only the non-negative frequencies along x.
#[derive(Clone, Copy)]
pub struct RealFft(pub Grid);

impl RealFft {
    pub fn spectrum_grid(self) -> Grid {
        Grid { width: self.0.width / 2 + 1, ..self.0 }
    }

    /// Yields the squared radial frequency of each bin of the spectrum, in cycles per voxel.
    pub fn iter_squared_frequencies(self) -> impl Iterator<Item = f32> {
        let square =
            |bin: usize, period: usize| (bin.min(period - bin) as f32 / period as f32).powi(2);
        let Grid { width, height, depth } = self.0;
        (0..height * depth).flat_map(move |row| {
            let row_sum = square(row % height, height) + square(row / height, depth);
            (0..width / 2 + 1).map(move |x| row_sum + square(x, width))
        })
    }

    fn iter_axes(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..3).filter(move |&axis| axis == 0 || self.0.sizes()[axis] > 1)
    }

    /// Adds the orthonormal spectrum of `image`, whose voxel `origin` has a phase of 0.
    pub fn add_forward(self, graph: &mut Graph, image: Tensor, origin: [usize; 3]) -> Tensor {
        self.iter_axes().fold(image, |values, axis| {
            let fft = Fft {
                axis,
                length: self.0.sizes()[axis],
                is_inverse: false,
                origins: [origin[axis], 0],
            };
            graph.fft(values, fft, self.spectrum_grid().sizes()[axis], 2)
        })
    }

    /// Adds the inverse transform of `spectrum`, cropped to `grid` from the voxel at `offset`.
    pub fn add_inverse(
        self,
        graph: &mut Graph,
        spectrum: Tensor,
        grid: Grid,
        offset: [usize; 3],
    ) -> Tensor {
        // The bins that have a conjugate partner count twice.
        let width = self.spectrum_grid().width;
        let counts = (0..width).map(|bin| if 2 * bin % self.0.width == 0 { 1.0 } else { 2.0 });
        let counts = graph.constant(Shape::matrix(width, 2), &duplicate_for_complex(counts));
        let spectrum = graph.map(spectrum * counts);
        self.iter_axes().rev().fold(spectrum, |values, axis| {
            let length = self.0.sizes()[axis];
            let fft = Fft { axis, length, is_inverse: true, origins: [0, length - offset[axis]] };
            graph.fft(values, fft, grid.sizes()[axis], if axis == 0 { 1 } else { 2 })
        })
    }

    /// Adds a constant with two values for each bin of the spectrum.
    pub fn add_table(self, graph: &mut Graph, values: &Arc<[f32]>) -> Tensor {
        graph.constant(Shape::new(1, self.spectrum_grid(), 2), values)
    }

    /// Adds the filter that multiplies the spectrum of `image` by `gains`, which
    /// [`duplicate_for_complex`] built, or by `1 / (gains + damping)`.
    pub fn add_filter(
        self,
        graph: &mut Graph,
        image: Tensor,
        gains: &Arc<[f32]>,
        damping: Option<Tensor>,
    ) -> Tensor {
        let (spectrum, gains) =
            (self.add_forward(graph, image, [0; 3]), self.add_table(graph, gains));
        let filtered =
            graph.map(damping.map_or(spectrum * gains, |damping| spectrum / (gains + damping)));
        self.add_inverse(graph, filtered, image.shape().grid, [0; 3])
    }

    /// Computes the unnormalized spectrum of `values` on `grid`, whose voxel `origin` has a phase of 0.
    pub fn compute_spectrum(
        self,
        device: &Device,
        (values, grid): (&[f32], Grid),
        origin: [usize; 3],
    ) -> Result<Vec<Complex32>> {
        let spectrum = run_graph(device, Shape::new(1, grid, 1), values, |graph, image| {
            let spectrum = self.add_forward(graph, image, origin);
            graph.map(spectrum * (self.0.voxel_count() as f64).sqrt())
        })?;
        Ok(bytemuck::pod_collect_to_vec(&spectrum))
    }
}

/// Repeats each of the real `factors` for both channels of a complex tensor.
pub fn duplicate_for_complex(factors: impl IntoIterator<Item = f32>) -> Arc<[f32]> {
    factors.into_iter().map(|factor| [factor; 2]).collect::<Vec<_>>().into_flattened().into()
}
