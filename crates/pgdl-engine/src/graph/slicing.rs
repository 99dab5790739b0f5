//! Slicing, concatenation and indexing along any axis.

use std::ops::Range;

use super::{Axis, Graph, Kernel, Shape, Tensor};

/// Inputs of one kernel, which keeps a step within a GPU's storage bindings.
const MAX_COPY_INPUTS: usize = 4;

impl Graph {
    /// Selects the indices in `range` along `axis`.
    pub fn slice(&mut self, tensor: Tensor, axis: Axis, range: Range<usize>) -> Tensor {
        let shape = tensor.shape();
        assert!(
            range.start < range.end && range.end <= shape.extents()[axis as usize],
            "range {range:?} is empty or exceeds axis {axis:?} of shape {shape}"
        );
        let offsets = vec![build_offset(axis, range.start as isize)];
        self.push_kernel(
            Kernel::OffsetCopy(offsets),
            &[tensor],
            resize_axis(shape, axis, range.len()),
        )
    }

    /// Builds a tensor of `shape` from the elements of `tensor` at separable `indices`, which can
    /// crop, pad and flip it. Both have one sample. Not differentiable.
    ///
    /// `indices` is a column of the source coordinate for each channel, column, row and plane of the
    /// result, in that order. A negative coordinate gives 0. Spatial axis `i` of the result runs
    /// along axis `source_axes[i]` of `tensor`.
    pub fn gather(
        &mut self,
        tensor: Tensor,
        indices: Tensor,
        source_axes: [usize; 3],
        shape: Shape,
    ) -> Tensor {
        assert_eq!([tensor.shape().batch_size, shape.batch_size], [1; 2]);
        assert_eq!(indices.shape(), Shape::matrix(shape.extents()[..4].iter().sum(), 1));
        self.push_kernel(Kernel::Gather { source_axes }, &[tensor, indices], shape)
    }

    /// Concatenates `tensors` along `axis`. Their other extents must be equal.
    pub fn concat(&mut self, tensors: &[Tensor], axis: Axis) -> Tensor {
        match *tensors {
            [] => panic!("expected at least one tensor to concatenate"),
            [tensor] => return tensor,
            _ if tensors.len() > MAX_COPY_INPUTS => {
                let groups = tensors.chunks(MAX_COPY_INPUTS).map(|group| self.concat(group, axis));
                let groups: Vec<Tensor> = groups.collect();
                return self.concat(&groups, axis);
            }
            _ => {}
        }
        let first_shape = tensors[0].shape();
        let (mut offsets, mut length) = (Vec::new(), 0);
        for shape in tensors.iter().map(|tensor| tensor.shape()) {
            assert!(
                resize_axis(shape, axis, 1) == resize_axis(first_shape, axis, 1),
                "cannot concatenate shapes {first_shape} and {shape} along axis {axis:?}"
            );
            offsets.push(build_offset(axis, -(length as isize)));
            length += shape.extents()[axis as usize];
        }
        self.push_kernel(
            Kernel::OffsetCopy(offsets),
            tensors,
            resize_axis(first_shape, axis, length),
        )
    }
}

fn build_offset(axis: Axis, distance: isize) -> [isize; 5] {
    std::array::from_fn(|index| if index == axis as usize { distance } else { 0 })
}

fn resize_axis(shape: Shape, axis: Axis, length: usize) -> Shape {
    let mut extents = shape.extents();
    extents[axis as usize] = length;
    let [channel_count, width, height, depth, batch_size] = extents;
    Shape::new(batch_size, [width, height, depth].into(), channel_count)
}
