use clap::builder::PossibleValuesParser;
use inferry_text::{Model, reasoning_parser_names, tool_parser_names};

#[derive(clap::Args)]
pub struct Parsers {
    /// How the model writes tool calls [default: as its chat template does]
    #[arg(long, env = "INFERRY_TOOL_PARSER", value_name = "NAME")]
    #[arg(value_parser = PossibleValuesParser::new(tool_parser_names()))]
    pub tool_parser: Option<String>,
    /// How the model marks its reasoning [default: as its chat template does]
    #[arg(long, env = "INFERRY_REASONING_PARSER", value_name = "NAME")]
    #[arg(value_parser = PossibleValuesParser::new(reasoning_parser_names()))]
    pub reasoning_parser: Option<String>,
}

pub fn log(model: &Model) {
    let (tool_parser, reasoning_parser) = (model.tool_parser(), model.reasoning_parser());
    tracing::info!(%tool_parser, %reasoning_parser, "chose the parsers");
    model.describe_formats().iter().for_each(|line| tracing::info!("{line}"));
    model.template_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
}
