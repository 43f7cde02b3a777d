//! Tokens to what a delta says: decode, split into reasoning, text and calls, then match stops.

use inferry_schemas::{Delta, ToolCallPiece};

use super::call_ids::CallIds;
use super::decoder::Decoder;
use super::stops::StopScanner;
use super::{Rules, StrictCalls, StrictTools};
use crate::model::Piece;
use crate::plan::Plan;
use crate::split::{Part, Scanner};

/// Something in the text that ends a choice, unknown to the engine.
#[derive(Clone, Copy)]
pub(super) enum TextEnd<'a> {
    Stop(&'a str),
    EndOfTurn,
    /// The model began a call beyond those that the job allows.
    ExtraCall,
}

pub(super) struct Answer<'a> {
    rules: &'a Rules,
    decoder: Decoder,
    decoded: String,
    /// `None` if all of the output is text.
    scanner: Option<Box<Scanner<'a>>>,
    stops: StopScanner<'a>,
    call_ids: &'a CallIds,
    strict_tools: &'a StrictTools,
    pub strict_calls: StrictCalls,
    pub call_count: u32,
    pub reasoning_tokens: u32,
    /// Tokens that the scanner holds, which count as reasoning if they turn out to be.
    undecided_tokens: u32,
}

impl<'a> Answer<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let rules = &plan.rules;
        let drop_leading_space = rules.opens_text && plan.model.vocabulary.pads_first_word;
        Self {
            rules,
            decoder: Decoder::new(drop_leading_space),
            decoded: String::new(),
            scanner: plan.syntax.as_ref().map(|syntax| Box::new(Scanner::new(syntax))),
            stops: StopScanner::new(&rules.stops, rules.keep_stop),
            call_ids: &plan.call_ids,
            strict_tools: &plan.strict,
            strict_calls: StrictCalls::default(),
            call_count: 0,
            reasoning_tokens: 0,
            undecided_tokens: 0,
        }
    }

    /// Unless `may_end`, stops and the end of a turn do not count.
    pub fn push(&mut self, piece: &Piece, may_end: bool, delta: &mut Delta) -> Option<TextEnd<'a>> {
        let is_needed = || self.scanner.as_ref().is_some_and(|scanner| scanner.needs(&piece.bytes));
        if !(piece.special && self.rules.skip_special_tokens) || is_needed() {
            self.decoder.push(&piece.bytes, &mut self.decoded);
        }
        if let Some(scanner) = &mut self.scanner {
            scanner.push(&self.decoded);
            self.undecided_tokens += 1;
            if scanner.take_has_thought() {
                self.reasoning_tokens += std::mem::take(&mut self.undecided_tokens);
            } else if !scanner.is_undecided() {
                self.undecided_tokens = 0;
            }
        }
        self.release(may_end, delta).or_else(|| self.release_stop_in_padding(may_end, delta))
    }

    /// Whitespace that ends a stop can't wait for a marker: the stop belongs to this token.
    fn release_stop_in_padding(&mut self, may_end: bool, delta: &mut Delta) -> Option<TextEnd<'a>> {
        let scanner = self.scanner.as_mut()?;
        if !self.stops.would_match(scanner.answer_padding()?) {
            return None;
        }
        scanner.release_padding();
        self.release(may_end, delta)
    }

    /// Releases all that is held, which may still hold a stop.
    pub fn finish(
        &mut self,
        is_cut: bool,
        may_end: bool,
        delta: &mut Delta,
    ) -> Option<TextEnd<'a>> {
        self.decoder.finish(&mut self.decoded);
        if let Some(scanner) = &mut self.scanner {
            scanner.push(&self.decoded);
            scanner.finish(is_cut);
            if scanner.take_has_thought() || scanner.is_reasoning() {
                self.reasoning_tokens += std::mem::take(&mut self.undecided_tokens);
            }
        }
        let end = self.release(may_end, delta);
        self.stops.finish(&mut delta.text);
        end
    }

    fn release(&mut self, may_end: bool, delta: &mut Delta) -> Option<TextEnd<'a>> {
        let Some(scanner) = &mut self.scanner else {
            let stop = self.stops.push(&self.decoded, may_end, &mut delta.text);
            self.decoded.clear();
            return stop.map(TextEnd::Stop);
        };
        self.decoded.clear();
        for part in scanner.take_parts() {
            if !matches!(part, Part::Text(_)) {
                // No stop spans reasoning or a call.
                self.stops.finish(&mut delta.text);
            }
            if let Part::Arguments(json) = &part {
                self.strict_calls.add(json);
            }
            match part {
                Part::Text(text) => {
                    if let Some(stop) = self.stops.push(&text, may_end, &mut delta.text) {
                        return Some(TextEnd::Stop(stop));
                    }
                }
                Part::Reasoning(_) if !self.rules.include_reasoning => {}
                Part::Reasoning(text) => delta.reasoning.push_str(&text),
                Part::Call(_) if self.call_count > 0 && !self.rules.parallel_calls => {
                    return Some(TextEnd::ExtraCall);
                }
                Part::Call(name) => {
                    self.strict_calls.open(&name, self.strict_tools);
                    let mut call = ToolCallPiece::default();
                    call.index = self.call_count;
                    call.id = Some(self.call_ids.of(delta.index, call.index));
                    call.function.name = Some(name);
                    delta.tool_calls.push(call);
                    self.call_count += 1;
                }
                Part::Arguments(json) => match delta.tool_calls.last_mut() {
                    Some(call) => call.function.arguments.push_str(&json),
                    None => {
                        let mut call = ToolCallPiece::default();
                        call.index = self.call_count.saturating_sub(1);
                        call.function.arguments = json;
                        delta.tool_calls.push(call);
                    }
                },
                Part::EndOfTurn if may_end && !self.rules.ignore_eos => {
                    return Some(TextEnd::EndOfTurn);
                }
                Part::EndOfTurn => {}
            }
        }
        None
    }
}
