//! ONNX export, which translates the same graph that pgdl runs.

mod proto;
mod translate;

use pgdl_core::ensure;
use prost::Message;

use self::translate::{OnnxTranslator, format_value_name};
use super::correction::{build_correction_graph, get_max_correction};
use super::{FIRST_FLOW_CHANNEL, Model, NORMALIZED_NOISE_SIGMA, NetworkGraph};
use crate::error::ModelError;
use crate::graph::{Kernel, Node, Op};
use crate::io::Output;
use crate::{Device, DeviceChoice, Precision, Result};

const OPSET_VERSION: i64 = 17;
/// The earliest IR version that supports [`OPSET_VERSION`].
const IR_VERSION: i64 = 8;
const INPUT_NAME: &str = "image";

impl Model {
    /// Writes an ONNX file with the axes batch, channel, (depth,) height and width. The batch size
    /// and the spatial sizes are dynamic.
    ///
    /// The `doc_string` of the file specifies how the input must be normalized.
    pub fn export_onnx(&self, output: Output) -> Result<()> {
        ensure!(!self.network.is_noise_estimator(), ModelError::NoiseEstimatorExport);
        let NetworkGraph { mut graph, input, output: output_tensor, layers } =
            self.build_export_graph();
        let (dimension_count, is_segmenter) =
            (self.network.dimensions(), self.network.is_segmenter());
        let (output_name, doc_string) = match is_segmenter {
            true => ("odds", "Give it (image - mean) / std. The two channels of `odds` are the logits of lying in an object and on a boundary. Any `flows` point towards each object's centroid.".into()),
            false => ("restored", format!("Give it (image - mean) * {NORMALIZED_NOISE_SIGMA} / sigma, where sigma is the standard deviation of white noise, and undo that on the result.")),
        };

        // Constant folding: some filters, such as the zero-mean ones, are functions of the weights.
        let get_conv_weights =
            |node: &Node| matches!(node.op, Op::Kernel(Kernel::Conv(_))).then(|| node.inputs[1]);
        let mut weight_graph = graph.clone();
        weight_graph.outputs = graph.nodes.iter().filter_map(get_conv_weights).collect();
        let mut program =
            Device::open(&DeviceChoice::Reference)?.compile(&weight_graph, Precision::F32)?;
        self.upload_weights(&mut program, &layers)?;
        program.run()?;

        let mut translator =
            OnnxTranslator { graph: proto::GraphProto::default(), dimension_count };
        translator.add_reflect_padding(INPUT_NAME, self.network.min_input_grid());
        translator.rename_last_output(format_value_name(input));
        graph.outputs = vec![output_tensor];
        let (is_live, mut depends_on_input) =
            (graph.mark_live_nodes(), vec![false; graph.nodes.len()]);
        depends_on_input[input.id] = true;
        for node in graph.nodes.iter().filter(|node| is_live[node.tensor.id]) {
            if node.inputs.iter().any(|operand| depends_on_input[operand.id]) {
                depends_on_input[node.tensor.id] = true;
                let weights =
                    get_conv_weights(node).map(|tensor| program.read(tensor)).transpose()?;
                translator.translate_node(node, &weights.unwrap_or_default());
            }
        }
        let cropped = translator.add_crop(&format_value_name(output_tensor), INPUT_NAME);
        let channel_count = output_tensor.shape().channel_count;
        let named_channels = [
            (output_name, 0..channel_count.min(FIRST_FLOW_CHANNEL)),
            ("flows", FIRST_FLOW_CHANNEL..channel_count),
        ];
        let mut outputs = Vec::new();
        for (name, channels) in
            named_channels.into_iter().filter(|(_, channels)| !channels.is_empty())
        {
            outputs.push(build_value_info(name, channels.len(), dimension_count));
            translator.add_channel_slice(&cropped, channels);
            translator.rename_last_output(name.into());
        }

        let model_proto = proto::ModelProto {
            ir_version: IR_VERSION,
            producer_name: "pgdl".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            doc_string,
            graph: proto::GraphProto {
                name: format!("weights {}", self.compute_checksum()),
                input: build_value_info(INPUT_NAME, 1, dimension_count),
                outputs,
                ..translator.graph
            },
            opset_import: proto::OperatorSetIdProto { version: OPSET_VERSION },
        };
        Ok(output.write_with(|writer| writer.write_all(&model_proto.encode_to_vec()))?)
    }

    /// Builds the graph to export. For a denoiser, it attenuates and clamps the correction.
    fn build_export_graph(&self) -> NetworkGraph {
        let grid = self.network.min_input_grid();
        if self.network.is_segmenter() {
            return self.network.build_graph(grid);
        }
        let NetworkGraph { mut graph, input, output: correction, layers } =
            build_correction_graph(self, grid);
        let mut restored = input + correction;
        if let Some(max_correction) =
            get_max_correction(self).map(|sigmas| f64::from(sigmas) * NORMALIZED_NOISE_SIGMA)
        {
            restored = restored - (correction - max_correction).relu()
                + (correction * -1.0 - max_correction).relu();
        }
        NetworkGraph { output: graph.map(restored), graph, input, layers }
    }
}

/// Builds the declaration of an ONNX input or output with dynamic batch and spatial sizes.
fn build_value_info(
    name: &str,
    channel_count: usize,
    dimension_count: usize,
) -> proto::ValueInfoProto {
    let build_dynamic_dim =
        |name: &str| proto::DimensionProto { dim_value: None, dim_param: Some(name.into()) };
    let leading_dims = [
        build_dynamic_dim("batch"),
        proto::DimensionProto { dim_value: Some(channel_count as i64), dim_param: None },
    ];
    let spatial_dims =
        ["depth", "height", "width"].into_iter().skip(3 - dimension_count).map(build_dynamic_dim);
    let shape =
        proto::TensorShapeProto { dims: leading_dims.into_iter().chain(spatial_dims).collect() };
    let tensor_type = proto::TensorTypeProto { elem_type: proto::DATA_TYPE_FLOAT, shape };
    proto::ValueInfoProto { name: name.into(), value_type: proto::TypeProto { tensor_type } }
}
