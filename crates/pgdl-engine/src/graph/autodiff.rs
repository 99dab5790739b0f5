//! Reverse-mode automatic differentiation, which appends gradient nodes to the graph.

use super::{
    BinaryOp, Expr, ExprKind, Graph, Kernel, Node, Op, PaddingMode, Shape, StencilTap, Tensor,
    UnaryOp,
};

/// The partial gradients during backpropagation, indexed by node.
struct Adjoints {
    sums: Vec<Option<Expr>>,
    /// Whether the node depends on a tensor whose gradient was requested.
    requires_gradient: Vec<bool>,
}

impl Adjoints {
    fn accumulate_gradient(&mut self, tensor: Tensor, term: Expr) {
        let sum = &mut self.sums[tensor.id];
        *sum = Some(sum.take().unwrap_or(0.0.into()) + term);
    }
}

impl Graph {
    /// Appends the gradient of the scalar `loss` with respect to each of `inputs`.
    ///
    /// # Panics
    /// If the path to an input contains a kernel that is not differentiable: noise, a phantom, a
    /// gather, a matrix product, a periodic filter, or a filter with [`PaddingMode::Nearest`].
    pub fn gradients(&mut self, loss: Tensor, inputs: &[Tensor]) -> Vec<Tensor> {
        assert_eq!(loss.shape, Shape::SCALAR, "the loss must be a scalar");
        let node_count = self.nodes.len();
        let mut adjoints =
            Adjoints { sums: vec![None; node_count], requires_gradient: vec![false; node_count] };
        for node in &self.nodes {
            adjoints.requires_gradient[node.tensor.id] = inputs.contains(&node.tensor)
                || !self.detached.contains(&node.tensor)
                    && node.inputs.iter().any(|input| adjoints.requires_gradient[input.id]);
        }
        adjoints.accumulate_gradient(loss, 1.0.into());
        for id in (0..=loss.id).rev() {
            let node = self.nodes[id].clone();
            if let Some(gradient) = adjoints.sums[id].clone() {
                self.backpropagate_node(&node, gradient, &mut adjoints);
            }
        }
        let get_gradient = |input: &Tensor| adjoints.sums[input.id].clone().unwrap_or(0.0.into());
        inputs.iter().map(|input| self.map_to_shape(get_gradient(input), input.shape)).collect()
    }

    /// Applies to `values` the adjoint of a linear map from tensors of `shape`, whose nodes
    /// `add_linear_map` adds. Those nodes are not run.
    pub fn apply_adjoint(
        &mut self,
        values: Tensor,
        shape: Shape,
        add_linear_map: impl FnOnce(&mut Self, Tensor) -> Tensor,
    ) -> Tensor {
        let argument = self.map_to_shape(0.0, shape);
        let result = add_linear_map(self, argument);
        let inner_product = self.sum(result * values, Shape::SCALAR);
        self.gradients(inner_product, &[argument])[0]
    }

    /// Accumulates the gradients of the inputs of `node`, given the `gradient` of its output.
    fn backpropagate_node(&mut self, node: &Node, gradient: Expr, adjoints: &mut Adjoints) {
        let shape = node.tensor.shape;
        // A constant gradient is not materialized, so the weights of loss terms need no kernel.
        let gradient = match gradient.as_constant() {
            Some(_) => gradient,
            None => self.map_to_shape(gradient, shape).into(),
        };
        match &node.op {
            Op::Input => {}
            Op::Map(expr) => self.backpropagate_map(node, expr, gradient, adjoints),
            Op::Kernel(Kernel::Sum) => adjoints.accumulate_gradient(node.inputs[0], gradient),
            Op::Kernel(kernel) => {
                let gradient = self.map_to_shape(gradient, shape);
                // The input's gradient comes first, so that the weights can be updated in place.
                for (input_index, &input) in node.inputs.iter().enumerate() {
                    if adjoints.requires_gradient[input.id] {
                        let (adjoint, adjoint_inputs) =
                            build_adjoint_kernel(kernel, input_index, &node.inputs, gradient);
                        adjoints.accumulate_gradient(
                            input,
                            self.push_kernel(adjoint, &adjoint_inputs, input.shape).into(),
                        );
                    }
                }
            }
        }
    }

    /// Accumulates the gradients of the inputs of the pointwise `node`, which evaluates `expr`.
    fn backpropagate_map(
        &mut self,
        node: &Node,
        expr: &Expr,
        output_gradient: Expr,
        adjoints: &mut Adjoints,
    ) {
        let (expr, output_gradient) = match expr.kind() {
            // A ReLU's output is positive exactly where its input is, so the input need not be
            // stored.
            ExprKind::Binary(BinaryOp::Gate, value, condition) if value.ptr_eq(condition) => {
                (value, output_gradient.gate(node.tensor))
            }
            _ => (expr, output_gradient),
        };
        for &input in &node.inputs {
            if adjoints.requires_gradient[input.id]
                && let Some(mut term) = apply_chain_rule(expr, input, output_gradient.clone())
            {
                if input.shape != node.tensor.shape {
                    let broadcast_term = self.map_to_shape(term, node.tensor.shape);
                    term = self.sum(broadcast_term, input.shape).into();
                }
                adjoints.accumulate_gradient(input, term);
            }
        }
    }
}

/// Returns the kernel that computes the gradient of `inputs[input_index]` from `output_gradient`,
/// and the tensors that this kernel reads.
fn build_adjoint_kernel(
    kernel: &Kernel,
    input_index: usize,
    inputs: &[Tensor],
    output_gradient: Tensor,
) -> (Kernel, Vec<Tensor>) {
    match kernel {
        Kernel::Conv(conv) if input_index == 1 => {
            (Kernel::ConvWeightGradient(*conv), vec![inputs[0], output_gradient])
        }
        Kernel::Conv(conv) if conv.padding_mode == PaddingMode::Zero => {
            (Kernel::ConvInputGradient(*conv), vec![output_gradient, inputs[1]])
        }
        Kernel::Stencil(taps, PaddingMode::Zero) => {
            let mirror_tap =
                |tap: &StencilTap| StencilTap { offset: tap.offset.map(|offset| -offset), ..*tap };
            (
                Kernel::Stencil(taps.iter().map(mirror_tap).collect(), PaddingMode::Zero),
                vec![output_gradient],
            )
        }
        &Kernel::Radon { geometry, is_adjoint } if input_index == 0 => {
            (Kernel::Radon { geometry, is_adjoint: !is_adjoint }, vec![output_gradient, inputs[1]])
        }
        Kernel::Fft(fft) => (Kernel::Fft(fft.to_adjoint()), vec![output_gradient]),
        Kernel::ComplexProduct { is_conjugate } if input_index == 0 => {
            let kernel = Kernel::ComplexProduct { is_conjugate: !is_conjugate };
            (kernel, vec![output_gradient, inputs[1]])
        }
        Kernel::Interpolation { is_adjoint } if input_index == 0 => {
            let kernel = Kernel::Interpolation { is_adjoint: !is_adjoint };
            (kernel, vec![output_gradient, inputs[1], inputs[2]])
        }
        Kernel::OffsetCopy(offsets) => {
            let reversed_offset = offsets[input_index].map(|offset| -offset);
            (Kernel::OffsetCopy(vec![reversed_offset]), vec![output_gradient])
        }
        Kernel::PixelUnshuffle => (Kernel::PixelShuffle, vec![output_gradient]),
        Kernel::PixelShuffle => (Kernel::PixelUnshuffle, vec![output_gradient]),
        other => panic!(
            "kernel `{}` is not differentiable with respect to input {input_index}",
            other.name()
        ),
    }
}

/// Multiplies `output_gradient` by the derivative of `expr` with respect to `input`. Returns `None`
/// if `expr` has no differentiable dependence on `input`.
fn apply_chain_rule(expr: &Expr, input: Tensor, output_gradient: Expr) -> Option<Expr> {
    match expr.kind() {
        ExprKind::Constant(_) | ExprKind::Coordinate(_) => None,
        ExprKind::Unary(UnaryOp::Floor, _) | ExprKind::Binary(BinaryOp::Poisson, ..) => None,
        ExprKind::Read(tensor) => (*tensor == input).then_some(output_gradient),
        ExprKind::Unary(UnaryOp::Sqrt, operand) => {
            apply_chain_rule(operand, input, output_gradient * 0.5 / expr.clone())
        }
        ExprKind::Unary(UnaryOp::Ln, operand) => {
            apply_chain_rule(operand, input, output_gradient / operand.clone())
        }
        ExprKind::Unary(UnaryOp::Exp, operand) => {
            apply_chain_rule(operand, input, output_gradient * expr.clone())
        }
        ExprKind::Binary(op, left, right) => {
            let left_gradient = match op {
                BinaryOp::Add | BinaryOp::Sub => output_gradient.clone(),
                BinaryOp::Min => output_gradient.clone().gate(right.clone() - left.clone()),
                BinaryOp::Max => output_gradient.clone().gate(left.clone() - right.clone()),
                _ => output_gradient.clone().apply_binary_op(*op, right.clone()),
            };
            let right_gradient = match op {
                BinaryOp::Add => Some(output_gradient),
                BinaryOp::Sub => Some(output_gradient * -1.0),
                BinaryOp::Min | BinaryOp::Max => Some(output_gradient - left_gradient.clone()),
                BinaryOp::Mul => Some(output_gradient * left.clone()),
                BinaryOp::Div => Some(output_gradient * -1.0 * expr.clone() / right.clone()),
                BinaryOp::Gate | BinaryOp::Poisson => None,
            };
            let right_gradient = right_gradient
                .and_then(|output_gradient| apply_chain_rule(right, input, output_gradient));
            apply_chain_rule(left, input, left_gradient)
                .into_iter()
                .chain(right_gradient)
                .reduce(|a, b| a + b)
        }
    }
}
