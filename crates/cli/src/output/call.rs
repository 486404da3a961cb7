//! A traced call, and how its breakpoints are set, as fields and in words.

use exoscope::{Argument, Call, Hiding, Setup, Value as Decoded};
use serde_json::{Value, json};

use super::{escaped, json, units};

pub fn fields(call: &Call) -> Value {
    let names = |is_wanted: fn(&Argument) -> bool| -> Vec<&str> {
        call.arguments
            .iter()
            .filter(|argument| is_wanted(argument))
            .map(|argument| &*argument.name)
            .collect()
    };
    let mut row = json!({
        "pid": call.caller.map(|caller| caller.pid),
        "name": call.caller.map(|caller| json::text(&caller.name())),
        "call": call.name,
        "args": call.arguments.iter().map(|argument| value(&argument.value)).collect::<Vec<_>>(),
        "arg_names": names(|_| true),
        "tid": call.caller.map(|caller| caller.tid),
        "uid": call.caller.map(|caller| caller.uid),
        "vcpu": call.vcpu,
        "bits": if call.is_32_bit { 32 } else { 64 },
    });
    let partial =
        names(|argument| argument.is_cut || matches!(argument.value, Decoded::Unreadable(_)));
    if !partial.is_empty() {
        row["partial"] = json!(partial);
    }
    if let Some(result) = &call.result {
        (row["result"], row["error"]) = (value(result), json!(call.error));
    }
    row
}

fn value(value: &Decoded) -> Value {
    match value {
        Decoded::Number(number) => json!(number),
        Decoded::Address(address) | Decoded::Unreadable(address) => json::address(*address),
        Decoded::Text(text) => json::text(text),
        Decoded::List(texts) => texts.iter().map(json::text).collect(),
        other => other.to_string().into(),
    }
}

pub fn words(call: &Call) -> String {
    let (pid, name) =
        (call.caller.map(|caller| caller.pid), call.caller.map(|caller| caller.name()));
    let arguments: Vec<String> = call.arguments.iter().map(Argument::to_string).collect();
    let mut line = format!(
        "pid {} ({})  {}({})",
        units::known(pid),
        units::known(name),
        escaped(&call.name),
        arguments.join(", ")
    );
    line.extend(call.result.as_ref().map(|result| format!(" = {result}")));
    line.extend(call.error.map(|error| format!(" {error}")));
    line + if call.is_32_bit { "  (32-bit)" } else { "" }
}

pub fn setup_fields(setup: &Setup) -> Value {
    let methods: Vec<&str> = setup.methods.iter().map(|(method, _)| method.name()).collect();
    let count: usize = setup.methods.iter().map(|(_, count)| count).sum();
    json!({"breakpoints": count, "methods": methods, "hiding": setup.hiding.name()})
}

pub fn setup_words(setup: &Setup) -> String {
    let methods: Vec<String> =
        setup.methods.iter().map(|(method, count)| format!("{count} by {method}")).collect();
    match setup.hiding {
        Hiding::Off => format!("; breakpoints: {}, not hidden", methods.join(", ")),
        hiding => format!("; breakpoints: {}, hiding: {hiding}", methods.join(", ")),
    }
}
