//! Translates the ops of a network's graph to ONNX nodes that are independent of the input size.

use std::ops::Range;

use super::proto::{self, AttributeProto};
use crate::Grid;
use crate::graph::{
    BinaryOp, Expr, ExprKind, Kernel, Node, Op, PaddingMode, Shape, Tensor, UnaryOp,
};
use crate::nn::{ConvLayer, to_pytorch_layout};

const UNSUPPORTED_OP_MESSAGE: &str = "exportable networks use only ops with an ONNX translation";

/// Appends nodes to an ONNX graph. The `add_*` methods return the name of the new value.
pub struct OnnxTranslator {
    pub graph: proto::GraphProto,
    pub dimension_count: usize,
}

/// Formats the name of the ONNX value that holds `tensor`.
pub fn format_value_name(tensor: Tensor) -> String {
    format!("tensor{}", tensor.id)
}

impl OnnxTranslator {
    pub fn add_node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attributes: &[AttributeProto],
    ) -> String {
        let output = format!("{}{}", op_type.to_lowercase(), self.graph.nodes.len());
        self.graph.nodes.push(proto::NodeProto {
            inputs: inputs.iter().map(|&name| name.into()).collect(),
            output: output.clone(),
            op_type: op_type.into(),
            attributes: attributes.to_vec(),
        });
        output
    }

    /// Sets the output name of the last node to `name`.
    pub fn rename_last_output(&mut self, name: String) {
        self.graph.nodes.last_mut().expect("the graph has at least one node").output = name;
    }

    fn add_initializer(&mut self, mut tensor: proto::TensorProto) -> String {
        let name = format!("constant{}", self.graph.initializers.len());
        tensor.name.clone_from(&name);
        self.graph.initializers.push(tensor);
        name
    }

    fn add_float_initializer(&mut self, shape: &[usize], values: Vec<f32>) -> String {
        self.add_initializer(proto::TensorProto::from_floats(shape, values))
    }

    pub fn add_integer_initializer(&mut self, values: impl IntoIterator<Item = usize>) -> String {
        self.add_initializer(proto::TensorProto::from_integers(
            values.into_iter().map(|value| value as i64).collect(),
        ))
    }

    /// Lists one value per ONNX axis: `leading` for batch and channel, then `spatial`, which is in
    /// x, y, z order, reversed.
    fn build_axis_values(&self, leading: [usize; 2], spatial: [usize; 3]) -> Vec<usize> {
        leading.into_iter().chain(spatial[..self.dimension_count].iter().rev().copied()).collect()
    }

    /// Builds an attribute that lists `spatial` in ONNX axis order, `repeat_count` times.
    fn build_spatial_attribute(
        &self,
        name: &str,
        spatial: [usize; 3],
        repeat_count: usize,
    ) -> AttributeProto {
        let values = self.build_axis_values([0; 2], spatial)[2..].repeat(repeat_count);
        AttributeProto::from_integers(name, values.into_iter().map(|value| value as i64).collect())
    }

    /// Appends the ONNX nodes for one graph node. For a convolution, `weights` holds the values of
    /// its second input.
    pub fn translate_node(&mut self, Node { op, inputs, tensor }: &Node, weights: &[f32]) {
        let (image, shape) = (format_value_name(inputs[0]), tensor.shape());
        match op {
            Op::Map(expr) => drop(self.translate_expr(expr, shape)),
            &Op::Kernel(Kernel::Conv(conv)) => {
                let layer = ConvLayer { conv, weights: inputs[1], init_gain: 1.0 };
                let [filters, bias] = to_pytorch_layout(layer, weights);
                let filter_shape = self.build_axis_values(
                    [layer.output_channel_count(), layer.input_channel_count()],
                    [3; 3],
                );
                let (filters, bias) = (
                    self.add_float_initializer(&filter_shape, filters),
                    self.add_float_initializer(&filter_shape[..1], bias),
                );
                self.add_conv(&image, &[&filters, &bias], [1; 3], conv.padding_mode);
            }
            Op::Kernel(kernel @ Kernel::Stencil(taps, padding_mode)) => {
                let radii = kernel.compute_input_radii().expect("a stencil has input radii");
                let window = Grid::from(radii.map(|radius| 2 * radius + 1));
                let mut filter = vec![0.0; window.voxel_count()];
                for tap in taps {
                    let position =
                        [0, 1, 2].map(|axis| radii[axis].wrapping_add_signed(tap.offset[axis]));
                    filter[window.linear_index(position)] += tap.weight as f32;
                }
                let filter = self
                    .add_float_initializer(&self.build_axis_values([1, 1], window.sizes()), filter);
                self.add_conv(&image, &[&filter], radii, *padding_mode);
            }
            Op::Kernel(Kernel::Sum) => {
                let [_, block @ .., _] = shape.compute_repeat_factors(inputs[0].shape());
                let attributes = ["kernel_shape", "strides"]
                    .map(|name| self.build_spatial_attribute(name, block, 1));
                let mean = self.add_node("AveragePool", &[&image], &attributes);
                let block_voxel_count =
                    self.add_float_initializer(&[], vec![Grid::from(block).voxel_count() as f32]);
                self.add_node("Mul", &[&mean, &block_voxel_count], &[]);
            }
            // ONNX's SpaceToDepth is 2D only, so a strided convolution with one-hot filters is
            // used.
            Op::Kernel(kernel @ (Kernel::PixelUnshuffle | Kernel::PixelShuffle)) => {
                let block_voxel_count = 1 << self.dimension_count;
                let channel_count = shape.channel_count.min(inputs[0].shape().channel_count);
                let filter_count = block_voxel_count * channel_count;
                let mut one_hot_filters = vec![0.0; filter_count * filter_count];
                for (index, filter) in one_hot_filters.chunks_mut(filter_count).enumerate() {
                    filter[index % channel_count * block_voxel_count + index / channel_count] = 1.0;
                }
                let one_hot_filters = self.add_float_initializer(
                    &self.build_axis_values([filter_count, channel_count], [2; 3]),
                    one_hot_filters,
                );
                let op_type =
                    if *kernel == Kernel::PixelUnshuffle { "Conv" } else { "ConvTranspose" };
                self.add_node(
                    op_type,
                    &[&image, &one_hot_filters],
                    &[self.build_spatial_attribute("strides", [2; 3], 1)],
                );
            }
            // Networks use it only to concatenate channels.
            Op::Kernel(Kernel::OffsetCopy(_)) => {
                let names: Vec<String> = inputs.iter().copied().map(format_value_name).collect();
                let names: Vec<&str> = names.iter().map(String::as_str).collect();
                self.add_node("Concat", &names, &[AttributeProto::from_integer("axis", 1)]);
            }
            _ => unreachable!("{UNSUPPORTED_OP_MESSAGE}"),
        }
        self.rename_last_output(format_value_name(*tensor));
    }

    fn add_conv(
        &mut self,
        image: &str,
        weights: &[&str],
        radii: [usize; 3],
        padding_mode: PaddingMode,
    ) {
        let (image, radii) = match padding_mode {
            PaddingMode::Zero => (image.to_owned(), radii),
            PaddingMode::Nearest => {
                let pads =
                    self.add_integer_initializer(self.build_axis_values([0; 2], radii).repeat(2));
                (
                    self.add_node(
                        "Pad",
                        &[image, &pads],
                        &[AttributeProto::from_string("mode", "edge")],
                    ),
                    [0; 3],
                )
            }
        };
        self.add_node(
            "Conv",
            &[&[&*image], weights].concat(),
            &[self.build_spatial_attribute("pads", radii, 2)],
        );
    }

    fn translate_expr(&mut self, expr: &Expr, shape: Shape) -> String {
        match expr.kind() {
            &ExprKind::Constant(value) => self.add_float_initializer(&[], vec![value as f32]),
            &ExprKind::Read(tensor) => self.add_nearest_upsample(tensor, shape),
            ExprKind::Unary(op, operand) => {
                let op_type = match op {
                    UnaryOp::Sqrt => "Sqrt",
                    UnaryOp::Ln => "Log",
                    UnaryOp::Exp => "Exp",
                    UnaryOp::Floor => "Floor",
                };
                let operand = self.translate_expr(operand, shape);
                self.add_node(op_type, &[&operand], &[])
            }
            ExprKind::Binary(op, left, right) => {
                let (left_name, has_identical_operands) =
                    (self.translate_expr(left, shape), left.ptr_eq(right));
                let right_name = if has_identical_operands {
                    left_name.clone()
                } else {
                    self.translate_expr(right, shape)
                };
                let op_type = match op {
                    BinaryOp::Add => "Add",
                    BinaryOp::Sub => "Sub",
                    BinaryOp::Mul => "Mul",
                    BinaryOp::Div => "Div",
                    BinaryOp::Gate if has_identical_operands => {
                        return self.add_node("Relu", &[&left_name], &[]);
                    }
                    _ => unreachable!("{UNSUPPORTED_OP_MESSAGE}"),
                };
                self.add_node(op_type, &[&left_name, &right_name], &[])
            }
            ExprKind::Coordinate(_) => unreachable!("{UNSUPPORTED_OP_MESSAGE}"),
        }
    }

    /// Upsamples `tensor` to `shape` by nearest-neighbor interpolation, if the grids differ.
    fn add_nearest_upsample(&mut self, tensor: Tensor, shape: Shape) -> String {
        let [_, factors @ .., _] = tensor.shape().compute_repeat_factors(shape);
        if factors == [1; 3] {
            return format_value_name(tensor);
        }
        let scales: Vec<f32> =
            self.build_axis_values([1; 2], factors).iter().map(|&factor| factor as f32).collect();
        let scales = self.add_float_initializer(&[scales.len()], scales);
        let attributes =
            [("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")];
        let attributes = attributes.map(|(name, value)| AttributeProto::from_string(name, value));
        self.add_node("Resize", &[&format_value_name(tensor), "", &scales], &attributes)
    }

    /// Reflect-pads `image` at the end of each axis to a multiple of `alignment`, as tiling does.
    pub fn add_reflect_padding(&mut self, image: &str, alignment: Grid) -> String {
        let shape = self.add_node("Shape", &[image], &[]);
        let (negated_shape, alignments) = (
            self.add_node("Neg", &[&shape], &[]),
            self.add_integer_initializer(self.build_axis_values([1; 2], alignment.sizes())),
        );
        let (start_pads, end_pads) = (
            self.add_integer_initializer(vec![0; 2 + self.dimension_count]),
            self.add_node("Mod", &[&negated_shape, &alignments], &[]),
        );
        let pads = self.add_node(
            "Concat",
            &[&start_pads, &end_pads],
            &[AttributeProto::from_integer("axis", 0)],
        );
        self.add_node("Pad", &[image, &pads], &[AttributeProto::from_string("mode", "reflect")])
    }

    /// Selects the `channels` of `image`.
    pub fn add_channel_slice(&mut self, image: &str, channels: Range<usize>) -> String {
        let [starts, ends, axes] =
            [channels.start, channels.end, 1].map(|value| self.add_integer_initializer([value]));
        self.add_node("Slice", &[image, &starts, &ends, &axes], &[])
    }

    /// Crops `padded` to the size of `image`, which undoes [`Self::add_reflect_padding`].
    pub fn add_crop(&mut self, padded: &str, image: &str) -> String {
        let ends = self.add_node("Shape", &[image], &[AttributeProto::from_integer("start", 2)]);
        let (starts, axes) = (
            self.add_integer_initializer(vec![0; self.dimension_count]),
            self.add_integer_initializer(2..2 + self.dimension_count),
        );
        self.add_node("Slice", &[padded, &starts, &ends, &axes], &[])
    }
}
