/*
 * Finds HTTP bodies, so that a download is not copied to the agent. This is only a hint, and so it
 * is lax. Where it loses its place, everything is copied until a side takes its turn with a
 * message. If it ever left out too much, the agent would see a gap, and never a wrong message.
 */
#pragma once

#include "bpf/tap/ring.h"

#define HEAD_MAX 4096
#define SKIP_MIN 512 /* less is cheaper to copy than to start another record for */
#define STEPS_MAX 128
#define LINES_MAX 64
#define DIGITS_MAX 16

#define ONES 0x0101010101010101ULL
#define WORD(a, b, c, d) ((__u64)((a) | (b) << 8 | (c) << 16 | (d) << 24))
#define RESPONSE_WORD WORD('H', 'T', 'T', 'P')

/* Requests of other methods seldom have a body, so they are not looked at. */
WEFT_INLINE bool starts_message(__u32 word, __u32 side)
{
	if (side == TAP_SERVER)
		return word == RESPONSE_WORD;
	return word == WORD('P', 'O', 'S', 'T') || word == WORD('P', 'U', 'T', ' ') ||
	       word == WORD('P', 'A', 'T', 'C');
}

/* The answer to HEAD describes a body, but what follows it is the next response. */
WEFT_INLINE bool may_be_response(__u32 word, __u64 size)
{
	return size < sizeof(word) || word == RESPONSE_WORD;
}

WEFT_INLINE const __u8 *head_at(const struct tap_state *state, __u64 at)
{
	barrier_var(at);
	return &state->bytes[at & (HEAD_MAX - 1)];
}

/* Where the line after this one starts in state->bytes, or 0. It tests eight bytes at once. */
SUBPROG weft_tap_next_line(const struct tap_state *state, __u64 at)
{
	for (int i = 0; state && i < HEAD_MAX / 8 && at < state->loaded; i++, at += 8) {
		__u64 word = *(const __u64 *)head_at(state, at) ^ ONES * '\n';
		__u64 zeroes = (word - ONES) & ~word & ONES << 7;

		if (zeroes)
			return at + 1 + (((zeroes & -zeroes) >> 7) * 0x0001020304050607 >> 56);
	}
	return 0;
}

/* Whether this header line may say how long the body is. */
WEFT_INLINE bool is_framing(const __u8 *line)
{
	__u32 word = *(const __u32 *)line | (__u32)(ONES * ' ');

	return word == WORD('c', 'o', 'n', 't') || word == WORD('t', 'r', 'a', 'n');
}

/* Notes what a header line says about the body. */
SUBPROG weft_tap_header(struct tap_state *state, __u64 at)
{
	__u64 first, second, length = 0;
	const __u8 *line;

	if (!state)
		return 0;
	line = head_at(state, at);
	first = ((const __u64 *)line)[0] | ONES * ' ';
	second = ((const __u64 *)line)[1] | ONES * ' ';
	if (first == (WORD('t', 'r', 'a', 'n') | WORD('s', 'f', 'e', 'r') << 32) &&
	    second == (WORD('-', 'e', 'n', 'c') | WORD('o', 'd', 'i', 'n') << 32))
		state->stream.chunked = true;
	if (first != (WORD('c', 'o', 'n', 't') | WORD('e', 'n', 't', '-') << 32) ||
	    second != (WORD('l', 'e', 'n', 'g') | WORD('t', 'h', ':', ' ') << 32))
		return 0;
	line += sizeof("content-length:");
	for (int i = 0; i < DIGITS_MAX && line[i] >= '0' && line[i] <= '9'; i++)
		length = length * 10 + line[i] - '0';
	state->stream.wanted = length;
	return 0;
}

/* Copies the packet's bytes from stream.wanted on to state->bytes. */
WEFT_INLINE bool load_head(struct __sk_buff *skb, struct tap_state *state, const __u64 max)
{
	__u64 from = state->stream.wanted;

	return load_bytes(skb, state, from, verifier_bound(state->end - from, max));
}

/* Reads a head that is whole in this packet. Returns whether there was one. */
SUBPROG weft_tap_head(struct __sk_buff *skb, struct tap_state *state)
{
	__u64 start;
	__u32 at = 0;

	if (!state || !load_head(skb, state, HEAD_MAX) ||
	    !starts_message(*(const __u32 *)state->bytes, state->event.side))
		return false;
	start = state->stream.wanted;
	state->stream.wanted = 0;
	for (int i = 0; i < LINES_MAX; i++) {
		const __u8 *line;

		at = weft_tap_next_line(state, at);
		if (!at || at + 2 > state->loaded)
			break;
		line = head_at(state, at);
		if (*line != '\r') {
			if (is_framing(line))
				weft_tap_header(state, at);
			continue;
		}
		state->text_end = start + at + 2;
		state->stream.after_head = state->text_end == state->end;

		if (state->event.side == TAP_SERVER && !state->stream.after_head &&
		    may_be_response(*(const __u32 *)(line + 2), state->loaded - at - 2))
			state->stream.wanted = state->stream.chunked = 0;
		state->stream.wanted += state->text_end;
		return true;
	}
	state->stream.wanted = start;
	state->stream.chunked = false;
	return false;
}

/* Reads a chunk's size, or the part of it that is in this packet. Returns false if it is none. */
SUBPROG weft_tap_chunk(struct __sk_buff *skb, struct tap_state *state)
{
	struct tap_stream *stream;

	if (!state || !load_head(skb, state, DIGITS_MAX))
		return false;
	stream = &state->stream;
	for (__u32 i = 0; i < DIGITS_MAX && i < state->loaded; i++) {
		__u8 byte = state->bytes[i];

		state->text_end = ++stream->wanted;
		if (byte == '\n' && stream->has_digits) {
			stream->wanted += stream->chunk_size;
			stream->chunked = stream->chunk_size != 0;
			stream->chunk_size = stream->has_digits = 0;
			break;
		}
		if (byte == '\r' || byte == '\n')
			continue;
		if ((__u8)(byte - '0') > 9 && (__u8)((byte | ' ') - 'a') > 5) {
			stream->chunked = false;
			return false;
		}
		stream->chunk_size = stream->chunk_size << 4 | ((byte & 15) + (byte >> 6) * 9);
		stream->has_digits = true;
	}
	return true;
}

/* Leaves out the body before stream.wanted, and reads what follows. Returns whether to go on. */
SUBPROG weft_tap_step(struct __sk_buff *skb, struct tap_state *state)
{
	__u64 body_end;

	if (!state || state->stream.wanted < state->start)
		return false;
	body_end = min_branchless(state->stream.wanted, state->end);
	if (body_end - state->text_end >= SKIP_MIN) {
		weft_tap_send(skb, state, state->text_end);
		state->unsent = body_end;
	}
	if (body_end == state->end)
		return false;
	return state->stream.chunked ? weft_tap_chunk(skb, state) : weft_tap_head(skb, state);
}

/* Sends the packet as far as the last body in it. The caller sends the rest. */
WEFT_INLINE void skip_bodies(struct __sk_buff *skb, struct tap_state *state,
			     struct tap_stream *stream, __u32 first_word)
{
	bool peer_has_spoken = stream->acked != (__u32)state->event.acked;

	stream->acked = state->event.acked;
	if (peer_has_spoken && starts_message(first_word, state->event.side)) {
		state->stream = (struct tap_stream){ .wanted = state->start };
	} else if (stream->after_head && state->event.side == TAP_SERVER &&
		   (state->start != stream->end ||
		    may_be_response(first_word, state->end - state->start))) {
		state->stream = (struct tap_stream){ .wanted = stream->end };
	} else {
		state->stream = *stream;
	}

	state->text_end = state->start;
	state->stream.after_head = false;
	for (int i = 0; i < STEPS_MAX && weft_tap_step(skb, state); i++)
		;
	stream->wanted = state->stream.wanted;
	stream->chunk_size = state->stream.chunk_size;
	stream->has_digits = state->stream.has_digits;
	stream->chunked = state->stream.chunked;
	stream->after_head = state->stream.after_head;
}
