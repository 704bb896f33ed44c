/*
 * The parser of DNS messages. It reads one field in each step and keeps all its state in a struct,
 * so a message may be cut anywhere, by TCP or by IP fragmentation. It reads the header, the
 * question and the answer section, and follows no compression pointer.
 *
 * The fuzzer compiles this file for the host, so it includes nothing of the dataplane. Its user
 * provides SUBPROG, verifier_bound(), barrier_var() and bpf_skb_load_bytes().
 */
#pragma once

#include "weft/names.h"

#define DNS_HEADER_SIZE 12
#define DNS_RECORD_SIZE 10
#define DNS_LABEL_MAX 63
#define DNS_POINTER 0xc0
#define DNS_RESPONSE 0x8000
#define DNS_OPCODE 0x7800
#define DNS_TRUNCATED 0x0200
#define DNS_RCODE 0x000f
#define DNS_CLASS_IN 1
#define DNS_TYPE_A 1
#define DNS_TYPE_CNAME 5
#define DNS_TYPE_AAAA 28
#define DNS_TTL_MAX 86400

/* Addresses that are held back until the answer section has proved well-formed. */
#define DNS_BATCH 256

#define EVERY_BYTE 0x0101010101010101ULL

enum dns_field {
	FIELD_LENGTH, /* TCP's prefix */
	FIELD_HEADER, /* and the length of the first label */
	FIELD_LABEL,  /* and the length of the next */
	FIELD_QUESTION,
	FIELD_OWNER,
	FIELD_RECORD,
	FIELD_ADDRESS,
	FIELD_NONE, /* the datagram has nothing more of interest */
};

/* Why reading has stopped. */
enum dns_event_kind {
	READ_ON,
	READ_END, /* of the packet */
	READ_MALFORMED,
	READ_QUESTION, /* of a query, whose remainder is then skipped */
	READ_ALIAS,    /* the first answer is a CNAME, whose data comes next */
	READ_BATCH,    /* no more addresses fit */
	READ_ANSWERS,  /* the answer section is complete */
};

struct dns_reader {
	struct dns_name name;
	__u8 overhang[DNS_LABEL_MAX + 1]; /* the verifier adds the largest offset and size */
	__u8 bytes[32];
	__u32 ttl;  /* the least so far */
	__u32 skip; /* bytes before the field */
	__u32 left; /* bytes of the message after the field */
	__u16 size; /* of the field */
	__u16 have;
	__u16 id;
	__u16 flags;
	__u16 answers; /* not yet begun */
	__u16 labels;
	__u8 field; /* enum dns_field */
	bool is_stream;
	bool wants_answers;
	bool has_record;
};

/* The part of one packet that is still to be read, and the addresses that it has yielded. */
struct dns_input {
	__u32 off;
	__u32 end;
	__u32 count;
	__u32 alias_size;
	struct ip_addr addr[DNS_BATCH];
};

WEFT_INLINE __u32 load_be16(const __u8 *bytes)
{
	return bytes[0] << 8 | bytes[1];
}

/* Moves on to what follows the message. */
WEFT_INLINE int reader_finish(struct dns_reader *reader, int event)
{
	reader->skip = reader->left;
	reader->left = 0;
	reader->size = 2;
	reader->field = reader->is_stream ? FIELD_LENGTH : FIELD_NONE;
	return event;
}

/* A server may cut a truncated message anywhere, and the whole records before that are good. */
WEFT_INLINE int reader_expect(struct dns_reader *reader, enum dns_field field, __u32 skip,
			      __u32 size)
{
	if (skip + size > reader->left)
		return reader_finish(reader, field >= FIELD_OWNER && reader->flags & DNS_TRUNCATED
						     ? READ_ANSWERS
						     : READ_MALFORMED);
	reader->left -= skip + size;
	reader->field = field;
	reader->skip = skip;
	reader->size = size;
	return READ_ON;
}

WEFT_INLINE int reader_begin_message(struct dns_reader *reader, __u32 size)
{
	reader->left = size;
	reader->name.size = 0;
	reader->labels = 0;
	reader->ttl = DNS_TTL_MAX;
	reader->has_record = false;
	return reader_expect(reader, FIELD_HEADER, 0, DNS_HEADER_SIZE + 1);
}

WEFT_INLINE int reader_begin_datagram(struct dns_reader *reader, bool wants_answers, __u32 size)
{
	reader->is_stream = false;
	reader->wants_answers = wants_answers;
	reader->have = 0;
	return reader_begin_message(reader, size);
}

WEFT_INLINE void reader_begin_stream(struct dns_reader *reader, bool wants_answers)
{
	reader->is_stream = true;
	reader->wants_answers = wants_answers;
	reader->have = 0;
	reader->left = 0;
	reader_finish(reader, READ_ON);
}

WEFT_INLINE bool reader_is_between_messages(const struct dns_reader *reader)
{
	return reader->field == FIELD_LENGTH && !reader->skip && !reader->have;
}

WEFT_INLINE int reader_next_label(struct dns_reader *reader, __u32 length)
{
	if (!length)
		return reader_expect(reader, FIELD_QUESTION, 0, 4);
	reader->name.size += reader->labels != 0;
	if (length > DNS_LABEL_MAX || reader->name.size + length > NAME_TEXT_MAX)
		return reader_finish(reader, READ_MALFORMED);
	reader->labels++;
	return reader_expect(reader, FIELD_LABEL, 0, length + 1);
}

WEFT_INLINE int reader_header(struct dns_reader *reader)
{
	const __u8 *header = reader->bytes;

	reader->id = load_be16(header);
	reader->flags = load_be16(header + 2);
	reader->answers = load_be16(header + 6);
	if ((reader->flags & (DNS_RESPONSE | DNS_OPCODE)) != reader->wants_answers * DNS_RESPONSE)
		return reader_finish(reader, READ_MALFORMED);
	/* An error grants nothing, and need not repeat the question. */
	if (reader->wants_answers && (reader->flags & DNS_RCODE || !reader->answers))
		return reader_finish(reader, READ_ANSWERS);
	if (load_be16(header + 4) != 1)
		return reader_finish(reader, READ_MALFORMED);
	return reader_next_label(reader, header[DNS_HEADER_SIZE]);
}

/* The label was read into the name, with the next length where its dot belongs. */
WEFT_INLINE int reader_label(struct dns_reader *reader)
{
	__u64 end = reader->name.size + reader->size - 1;
	__u8 length;

	barrier_var(end);
	end &= 0xff;
	length = reader->name.text[end];
	reader->name.text[end] = '.';
	reader->name.size = end;
	return reader_next_label(reader, length);
}

/* `skip` bytes of the last record's data come first. */
WEFT_INLINE int reader_next_record(struct dns_reader *reader, __u32 skip)
{
	if (!reader->answers && skip <= reader->left)
		return reader_finish(reader, READ_ANSWERS);
	reader->answers--;
	return reader_expect(reader, FIELD_OWNER, skip, 1);
}

WEFT_INLINE int reader_owner(struct dns_reader *reader)
{
	__u32 length = reader->bytes[0];

	if (!length || length >= DNS_POINTER)
		return reader_expect(reader, FIELD_RECORD, length != 0, DNS_RECORD_SIZE);
	if (length > DNS_LABEL_MAX)
		return reader_finish(reader, READ_MALFORMED);
	return reader_expect(reader, FIELD_OWNER, length, 1);
}

WEFT_INLINE int reader_record(struct dns_reader *reader, struct dns_input *input)
{
	const __u8 *record = reader->bytes;
	__u32 type = load_be16(record + 2) == DNS_CLASS_IN ? load_be16(record) : 0;
	__u32 ttl = load_be16(record + 4) << 16 | load_be16(record + 6);
	__u32 size = load_be16(record + 8);
	bool is_first = !reader->has_record;
	int event;

	/* RFC 2181 has a TTL with the top bit set count as 0. */
	if (ttl >> 31)
		ttl = 0;
	if (ttl < reader->ttl && size <= reader->left)
		reader->ttl = ttl;
	reader->has_record = true;
	if (type == DNS_TYPE_A || type == DNS_TYPE_AAAA) {
		if (size != (type == DNS_TYPE_A ? 4 : 16))
			return reader_finish(reader, READ_MALFORMED);
		return reader_expect(reader, FIELD_ADDRESS, 0, size);
	}
	event = reader_next_record(reader, size);
	input->alias_size = size;
	return !event && is_first && type == DNS_TYPE_CNAME ? READ_ALIAS : event;
}

WEFT_INLINE int reader_address(struct dns_reader *reader, struct dns_input *input)
{
	const struct ip_addr *read = (const struct ip_addr *)reader->bytes;
	__u64 slot = input->count++;
	int event;

	barrier_var(slot);
	input->addr[slot % DNS_BATCH] = reader->size == 4 ? addr_from_v4(read->word[0]) : *read;
	event = reader_next_record(reader, 0);
	return !event && input->count == DNS_BATCH ? READ_BATCH : event;
}

/* Acts on a complete field. */
SUBPROG weft_dns_field(struct dns_reader *reader, struct dns_input *input)
{
	if (!reader || !input)
		return READ_MALFORMED;
	switch (reader->field) {
	case FIELD_LENGTH:
		return reader_begin_message(reader, load_be16(reader->bytes));
	case FIELD_HEADER:
		return reader_header(reader);
	case FIELD_LABEL:
		return reader_label(reader);
	case FIELD_QUESTION:
		return reader->wants_answers ? reader_next_record(reader, 0)
					     : reader_finish(reader, READ_QUESTION);
	case FIELD_OWNER:
		return reader_owner(reader);
	case FIELD_RECORD:
		return reader_record(reader, input);
	default:
		return reader_address(reader, input);
	}
}

/* Takes as much of the field as the packet has. Returns whether that completes it. */
SUBPROG weft_dns_fill(struct __sk_buff *skb, struct dns_reader *reader, struct dns_input *input)
{
	__u64 size, at;
	int error;

	if (!reader || !input || reader->field == FIELD_NONE)
		return false;
	size = input->end - input->off;
	if (size <= reader->skip) {
		reader->skip -= size;
		input->off = input->end;
		return false;
	}
	size -= reader->skip;
	input->off += reader->skip;
	reader->skip = 0;
	if (size > (__u32)(reader->size - reader->have))
		size = reader->size - reader->have;
	if (reader->field == FIELD_LABEL) {
		at = reader->name.size + reader->have;
		barrier_var(at);
		error = bpf_skb_load_bytes(skb, input->off, (__u8 *)reader + (at & 0xff),
					   verifier_bound(size, DNS_LABEL_MAX + 1));
	} else {
		at = reader->have;
		barrier_var(at);
		error = bpf_skb_load_bytes(skb, input->off, reader->bytes + (at & 15),
					   verifier_bound(size, 16));
	}
	input->off += size;
	reader->have += size;
	if (error || reader->have < reader->size)
		return false;
	reader->have = 0;
	return true;
}

#define DNS_STEPS 32

SUBPROG weft_dns_steps(struct __sk_buff *skb, struct dns_reader *reader, struct dns_input *input)
{
	int event = READ_ON;

	for (int i = 0; i < DNS_STEPS && event == READ_ON; i++)
		event = weft_dns_fill(skb, reader, input) ? weft_dns_field(reader, input)
							  : READ_END;
	return event;
}

/* Returns an enum dns_event_kind, which is READ_ON if it has only run out of steps. */
SUBPROG weft_dns_read(struct __sk_buff *skb, struct dns_reader *reader, struct dns_input *input)
{
	int event = READ_ON;

	for (int i = 0; i < DNS_STEPS && event == READ_ON; i++)
		event = weft_dns_steps(skb, reader, input);
	return event;
}

/* ---- Names, eight bytes at a time ---- */

/* What weft_name_settle() finds. */
struct name_digest {
	__u64 hash;
	__u64 dots;
};

/* Returns whether more words follow. */
SUBPROG weft_name_settle_word(struct dns_name *name, struct name_digest *digest, __u32 index)
{
	const __u64 high = 0x80 * EVERY_BYTE;
	__u64 word, low, other, slot = index;
	__u32 left;

	barrier_var(slot);
	if (!name || !digest)
		return false;
	left = name->size - 8 * index;
	word = name->word[slot % 32];
	if (left < 8)
		word &= (1ULL << 8 * left) - 1;
	/* Adding to the low seven bits of a byte compares it, with the result in its high bit. */
	low = word & ~high;
	word |= ((low + (0x80 - 'A') * EVERY_BYTE) & ~(low + (0x7f - 'Z') * EVERY_BYTE) & ~word &
		 high) >>
		2;
	other = word ^ '.' * EVERY_BYTE;
	other |= (other & ~high) + ~high;
	digest->dots += ((~other & high) >> 7) * EVERY_BYTE >> 56;
	digest->hash = name_mix(digest->hash, word);
	name->word[slot % 32] = word;
	return left > 8;
}

/*
 * Puts a name in lower case, and mixes it into digest->hash. Returns false if a label has a dot in
 * it, which would let the name pass for another.
 */
SUBPROG weft_name_settle(struct dns_reader *reader, struct name_digest *digest)
{
	if (!reader || !digest)
		return false;
	digest->hash = name_mix(digest->hash, reader->name.size);
	digest->dots = 0;
	for (__u32 i = 0; i < 32; i++)
		if (!weft_name_settle_word(&reader->name, digest, i))
			break;
	return digest->dots + (reader->labels != 0) == reader->labels;
}
