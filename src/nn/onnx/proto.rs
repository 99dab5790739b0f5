//! The messages and fields of `onnx.proto` that the export needs, with their field numbers.

use prost::Message;

pub const DATA_TYPE_FLOAT: i32 = 1;
const DATA_TYPE_INT64: i32 = 7;

#[derive(Message)]
pub struct ModelProto {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(string, tag = "2")]
    pub producer_name: String,
    #[prost(string, tag = "3")]
    pub producer_version: String,
    #[prost(string, tag = "6")]
    pub doc_string: String,
    #[prost(message, required, tag = "7")]
    pub graph: GraphProto,
    #[prost(message, required, tag = "8")]
    pub opset_import: OperatorSetIdProto,
}

#[derive(Message)]
pub struct OperatorSetIdProto {
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<NodeProto>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<TensorProto>,
    #[prost(message, required, tag = "11")]
    pub input: ValueInfoProto,
    #[prost(message, repeated, tag = "12")]
    pub outputs: Vec<ValueInfoProto>,
}

#[derive(Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, tag = "2")]
    pub output: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<AttributeProto>,
}

#[derive(Clone, Message)]
pub struct AttributeProto {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    int_value: Option<i64>,
    #[prost(string, optional, tag = "4")]
    string_value: Option<String>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    int_values: Vec<i64>,
    #[prost(int32, tag = "20")]
    attribute_type: i32,
}

impl AttributeProto {
    pub fn from_integer(name: &str, value: i64) -> Self {
        Self { name: name.into(), int_value: Some(value), attribute_type: 2, ..Self::default() }
    }

    pub fn from_string(name: &str, value: &str) -> Self {
        Self {
            name: name.into(),
            string_value: Some(value.into()),
            attribute_type: 3,
            ..Self::default()
        }
    }

    pub fn from_integers(name: &str, values: Vec<i64>) -> Self {
        Self { name: name.into(), int_values: values, attribute_type: 7, ..Self::default() }
    }
}

#[derive(Message)]
pub struct TensorProto {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    #[prost(float, repeated, tag = "4")]
    float_data: Vec<f32>,
    #[prost(int64, repeated, tag = "7")]
    int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
}

impl TensorProto {
    pub fn from_floats(shape: &[usize], values: Vec<f32>) -> Self {
        let dims = shape.iter().map(|&length| length as i64).collect();
        Self { dims, data_type: DATA_TYPE_FLOAT, float_data: values, ..Self::default() }
    }

    pub fn from_integers(values: Vec<i64>) -> Self {
        Self {
            dims: vec![values.len() as i64],
            data_type: DATA_TYPE_INT64,
            int64_data: values,
            ..Self::default()
        }
    }
}

#[derive(Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub value_type: TypeProto,
}

#[derive(Message)]
pub struct TypeProto {
    #[prost(message, required, tag = "1")]
    pub tensor_type: TensorTypeProto,
}

#[derive(Message)]
pub struct TensorTypeProto {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, required, tag = "2")]
    pub shape: TensorShapeProto,
}

#[derive(Message)]
pub struct TensorShapeProto {
    #[prost(message, repeated, tag = "1")]
    pub dims: Vec<DimensionProto>,
}

/// A tensor dimension, with either a fixed `dim_value` or a symbolic `dim_param`.
#[derive(Message)]
pub struct DimensionProto {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, optional, tag = "2")]
    pub dim_param: Option<String>,
}
