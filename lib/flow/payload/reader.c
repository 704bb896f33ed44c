#include "lib/flow/payload/reader.h"

#include <string.h>

#include "lib/base/util.h"

struct held_piece {
	struct held_piece *next;
	uint64_t offset;
	size_t size;
	uint8_t data[];
};

static struct held_piece *unhold(struct payload_reader *reader, bool from_server)
{
	struct held_piece *held = reader->sides[from_server].held;

	reader->sides[from_server].held = held->next;
	reader->held_bytes -= held->size;
	reader->held_pieces--;
	return held;
}

void payload_stop(struct payload_reader *reader, enum unread why)
{
	if (reader->protocol == PAYLOAD_DONE)
		return;
	if (reader->protocol == PAYLOAD_HTTP)
		http_destroy(&reader->http);
	if (reader->protocol == PAYLOAD_TLS)
		tls_destroy(&reader->tls);
	while (reader->held_pieces)
		free(unhold(reader, !reader->sides[0].held));
	reader->protocol = PAYLOAD_DONE;
	if (why)
		reader->listener->unread(reader->context, why);
}

static enum unread hold(struct payload_reader *reader, const struct payload_piece *piece)
{
	struct held_piece **link = &reader->sides[piece->from_server].held, *held;

	if (reader->held_pieces == HELD_PIECES_MAX ||
	    reader->held_bytes + piece->size > HELD_BYTES_MAX)
		return UNREAD_GAP;
	held = malloc(sizeof(*held) + piece->size);
	if (!held)
		return UNREAD_LIMIT;
	while (*link && (*link)->offset <= piece->offset)
		link = &(*link)->next;
	*held = (struct held_piece){ *link, piece->offset, piece->size };
	memcpy(held->data, piece->data, piece->size);
	*link = held;
	reader->held_bytes += piece->size;
	reader->held_pieces++;
	return UNREAD_NONE;
}

/* The bytes start at or before those that are wanted. They are dated by the piece. */
static enum unread parse(struct payload_reader *reader, const struct payload_piece *piece,
			 uint64_t offset, const uint8_t *data, size_t size)
{
	uint64_t *wanted = &reader->sides[piece->from_server].wanted, known = *wanted - offset;
	struct payload_input input = { .from_server = piece->from_server,
				       .time_ns = piece->time_ns,
				       .listener = reader->listener,
				       .context = reader->context };
	enum unread why;

	if (known >= size)
		return UNREAD_NONE;
	input.data = data + known;
	input.size = size - known;
	if (reader->protocol == PAYLOAD_UNKNOWN) {
		if (piece->from_server || (*data != TLS_HANDSHAKE && (*data < 'A' || *data > 'Z')))
			return UNREAD_OTHER_PROTOCOL;
		reader->protocol = *data == TLS_HANDSHAKE ? PAYLOAD_TLS : PAYLOAD_HTTP;
	}
	why = reader->protocol == PAYLOAD_HTTP ? http_parse(&reader->http, &input)
					       : tls_parse(&reader->tls, &input);
	*wanted += input.size + input.skipped;
	return why;
}

static enum unread read_piece(struct payload_reader *reader, const struct payload_piece *piece)
{
	const __auto_type side = &reader->sides[piece->from_server];
	enum unread why;

	/* Bytes that have been acknowledged will not be sent again. A FIN counts as one. */
	if (piece->acked > reader->sides[!piece->from_server].wanted + 1)
		return UNREAD_GAP;
	if (piece->offset > side->wanted)
		return hold(reader, piece);
	why = parse(reader, piece, piece->offset, piece->data, piece->size);
	while (!why && side->held && side->held->offset <= side->wanted) {
		AUTO(free) struct held_piece *held = unhold(reader, piece->from_server);

		why = parse(reader, piece, held->offset, held->data, held->size);
	}
	return why;
}

void payload_read(struct payload_reader *reader, const struct payload_piece *piece)
{
	enum unread why;

	if (reader->protocol == PAYLOAD_DONE)
		return;
	why = read_piece(reader, piece);
	if (why || reader->sides[1].wanted >= SKIP_ALL)
		payload_stop(reader, why);
}

void payload_close(struct payload_reader *reader, uint64_t client_sent, uint64_t server_sent)
{
	enum unread why = UNREAD_NONE;

	if (client_sent > reader->sides[0].wanted || server_sent > reader->sides[1].wanted)
		why = UNREAD_GAP;
	else if (reader->protocol == PAYLOAD_TLS && reader->tls.server_name)
		reader->listener->handshake(reader->context, reader->tls.server_name, 0);
	else if (reader->protocol == PAYLOAD_TLS ||
		 (reader->protocol == PAYLOAD_HTTP && !reader->http.has_begun))
		why = UNREAD_OTHER_PROTOCOL;
	payload_stop(reader, why);
}

size_t payload_memory(const struct payload_reader *reader)
{
	size_t held = reader->held_bytes + reader->held_pieces * sizeof(struct held_piece);

	if (reader->protocol == PAYLOAD_HTTP)
		return held + http_memory(&reader->http);
	return held + (reader->protocol == PAYLOAD_TLS ? tls_memory(&reader->tls) : 0);
}
