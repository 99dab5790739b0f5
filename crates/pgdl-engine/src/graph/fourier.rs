//! Fourier transforms and the other kernels on complex tensors, whose two channels are the real and
//! the imaginary part.

use super::{Graph, Kernel, Shape, Tensor};

/// An orthonormal discrete Fourier transform along one axis.
///
/// Index `i` of the input or output is sample `(i - origin) mod length` of the transform. The
/// tensors may therefore be shorter than `length`, which pads with zeros or crops, or longer. A
/// real input has an imaginary part of 0, and a real output is the real part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fft {
    /// 0 for x, 1 for y and 2 for z.
    pub axis: usize,
    /// The period of the transform.
    pub length: usize,
    /// Whether the exponent is positive.
    pub is_inverse: bool,
    /// The index of sample 0 in the input, and in the output.
    pub origins: [usize; 2],
}

impl Fft {
    /// The largest length, at which the product of two indices fits a shader's `u32`.
    pub const MAX_LENGTH: usize = 1 << 16;

    pub(crate) fn to_adjoint(self) -> Self {
        let [input_origin, output_origin] = self.origins;
        Self { is_inverse: !self.is_inverse, origins: [output_origin, input_origin], ..self }
    }

    /// Returns the sample of the transform at `index` of the input (`side` 0) or output (`side` 1).
    #[inline]
    pub(crate) fn get_sample_index(self, side: usize, index: usize) -> usize {
        (index + self.length - self.origins[side] % self.length) % self.length
    }
}

impl Graph {
    /// Applies `fft` to `input`. The result has `output_size` voxels along the transformed axis, and
    /// `channel_count` channels: 1 if real, 2 if complex.
    pub fn fft(
        &mut self,
        input: Tensor,
        fft: Fft,
        output_size: usize,
        channel_count: usize,
    ) -> Tensor {
        assert!((1..=Fft::MAX_LENGTH).contains(&fft.length), "unsupported length in {fft:?}");
        assert!(input.shape.channel_count.max(channel_count) <= 2, "expected 1 or 2 channels");
        let mut sizes = input.shape.grid.sizes();
        sizes[fft.axis] = output_size;
        let shape = Shape::new(input.shape.batch_size, sizes.into(), channel_count);
        self.push_kernel(Kernel::Fft(fft), &[input], shape)
    }

    /// Multiplies the complex `values`, broadcast to the shape of `factors`, by those. It is
    /// differentiable with respect to `values`.
    pub fn multiply_complex(&mut self, values: Tensor, factors: Tensor) -> Tensor {
        assert_eq!([values, factors].map(|tensor| tensor.shape.channel_count), [2; 2]);
        let values = self.map_to_shape(values, factors.shape);
        let kernel = Kernel::ComplexProduct { is_conjugate: false };
        self.push_kernel(kernel, &[values, factors], factors.shape)
    }

    /// Interpolates each sample of the complex `grids` at scattered points, with a separable window.
    /// The result has one voxel per point.
    ///
    /// `points` has, per voxel, the x, y and z of the window's first voxel, and then the weights
    /// along x, y and z. Weights outside the grid are ignored. The points are sorted by the linear
    /// index of that first voxel, and `cell_starts` is a column of the first point at or after each
    /// index, with one more entry for the end. Points after the end must have weights of 0.
    pub fn interpolate(&mut self, grids: Tensor, points: Tensor, cell_starts: Tensor) -> Tensor {
        assert_eq!(grids.shape.channel_count, 2, "expected a complex tensor");
        assert_eq!(cell_starts.shape, Shape::matrix(grids.shape.grid.voxel_count() + 1, 1));
        assert!(points.shape.channel_count.is_multiple_of(3) && points.shape.batch_size == 1);
        let shape = grids.shape.with_grid(points.shape.grid);
        let kernel = Kernel::Interpolation { is_adjoint: false };
        self.push_kernel(kernel, &[grids, points, cell_starts], shape)
    }
}
