/*
 * The dataplane's parser of DNS answers, compiled for the host, against glibc's. Each input is read
 * as a datagram, and as a TCP stream that arrives in pieces of every small size.
 */
#include <arpa/nameser.h>
#include <ctype.h>
#include <resolv.h>

#include "test/fuzz/fuzz.h"

struct __sk_buff {
	const uint8_t *data;
	size_t size;
};

#define SUBPROG static int
#define barrier_var(variable) ((void)(variable))
#define verifier_bound(size, max) (assert((size) >= 1 && (size) <= (max)), (size))

static int bpf_skb_load_bytes(const struct __sk_buff *skb, uint32_t off, void *to, size_t size)
{
	assert(off + size <= skb->size);
	memcpy(to, skb->data + off, size);
	return 0;
}

#include "bpf/dns/reader.h"

#define MESSAGE_MAX 4096

/* What a message grants. It has no name if it has no address. */
struct reading {
	char name[NS_MAXDNAME];
	size_t name_size;
	uint32_t ttl;
	size_t count;
	struct ip_addr addr[MESSAGE_MAX / 15];
};

static void read_ours(const struct __sk_buff *skb, struct dns_reader *reader, size_t piece,
		      struct reading *out)
{
	static struct dns_input input;
	struct name_digest digest = {};
	int event = READ_END;

	input.off = input.end = input.count = 0;
	while (event != READ_ANSWERS && event != READ_MALFORMED) {
		if (event == READ_END) {
			assert(input.end < skb->size);
			input.end = skb->size - input.end > piece ? input.end + piece : skb->size;
		}
		event = weft_dns_read((struct __sk_buff *)skb, reader, &input);
		for (size_t i = 0; i < input.count; i++)
			out->addr[out->count++] = input.addr[i];
		input.count = 0;
	}
	if (event == READ_MALFORMED || !out->count || !weft_name_settle(reader, &digest)) {
		memset(out, 0, sizeof(*out));
		return;
	}
	out->ttl = reader->ttl;
	out->name_size = reader->name.size;
	memcpy(out->name, reader->name.text, reader->name.size);
}

/* The question must be spelled out, since nothing comes before it that a pointer could name. */
static const uint8_t *reference_question(const uint8_t *data, size_t size, struct reading *out)
{
	uint8_t wire[NS_MAXCDNAME];
	int used = ns_name_unpack(data, data + size, data + NS_HFIXEDSZ, wire, sizeof(wire));

	if (used < 0 || NS_HFIXEDSZ + (size_t)used + NS_QFIXEDSZ > size ||
	    memcmp(wire, data + NS_HFIXEDSZ, used) != 0)
		return NULL;
	for (const uint8_t *label = wire; *label; label += 1 + *label) {
		if (memchr(label + 1, '.', *label))
			return NULL;
		if (label != wire)
			out->name[out->name_size++] = '.';
		for (size_t i = 1; i <= *label; i++)
			out->name[out->name_size++] = tolower(label[i]);
	}
	return data + NS_HFIXEDSZ + used + NS_QFIXEDSZ;
}

/* Returns false if the record is an address of the wrong size. */
static bool reference_record(const uint8_t *fixed, struct reading *out)
{
	unsigned int type = ns_get16(fixed + 2) == ns_c_in ? ns_get16(fixed) : 0;
	unsigned int size = ns_get16(fixed + 8);
	uint32_t ttl = ns_get32(fixed + 4) > INT32_MAX ? 0 : ns_get32(fixed + 4);
	struct ip_addr addr = addr_from_v4(0);

	out->ttl = ttl < out->ttl ? ttl : out->ttl;
	if (type != ns_t_a && type != ns_t_aaaa)
		return true;
	if (size != (type == ns_t_a ? NS_INADDRSZ : NS_IN6ADDRSZ))
		return false;
	memcpy((char *)&addr + sizeof(addr) - size, fixed + NS_RRFIXEDSZ, size);
	out->addr[out->count++] = addr;
	return true;
}

/* Returns whether the question and every answer are whole and well-formed. */
static bool read_reference(const uint8_t *data, size_t size, struct reading *out)
{
	const HEADER *header = (const void *)data;
	const uint8_t *end = data + size, *at;

	out->ttl = DNS_TTL_MAX;
	if (size < NS_HFIXEDSZ || !header->qr || header->opcode || header->rcode ||
	    ntohs(header->qdcount) != 1 || !(at = reference_question(data, size, out)))
		return false;
	for (unsigned int left = ntohs(header->ancount); left; left--) {
		int record = ns_skiprr(at, end, ns_s_an, 1);

		if (record < 0 || !reference_record(at + dn_skipname(at, end), out))
			return false;
		at += record;
	}
	return true;
}

static void compare(const struct reading *ours, const struct reading *reference, bool is_whole,
		    bool is_truncated)
{
	/* Of a truncated message we may take the records before the cut, and only those. */
	if (!is_whole && !(is_truncated && ours->count)) {
		assert(!ours->count);
		return;
	}
	assert(ours->count == reference->count);
	assert(memcmp(ours->addr, reference->addr, ours->count * sizeof(*ours->addr)) == 0);
	assert(!ours->count ||
	       (ours->ttl == reference->ttl && ours->name_size == reference->name_size &&
		memcmp(ours->name, reference->name, ours->name_size) == 0));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct reading reference, datagram, stream;
	static uint8_t framed[2 + MESSAGE_MAX];
	struct dns_reader reader = {};
	bool is_whole;

	if (size > MESSAGE_MAX)
		return 0;
	reference = datagram = (struct reading){};
	is_whole = read_reference(data, size, &reference);
	if (reader_begin_datagram(&reader, true, size) == READ_ON)
		read_ours(&(struct __sk_buff){ data, size }, &reader, size, &datagram);
	compare(&datagram, &reference, is_whole, size > 2 && data[2] & DNS_TRUNCATED >> 8);

	ns_put16(size, framed);
	memcpy(framed + 2, data, size);
	for (size_t piece = 1; piece < 20; piece += 1 + piece / 2) {
		stream = (struct reading){};
		reader_begin_stream(&reader, true);
		read_ours(&(struct __sk_buff){ framed, 2 + size }, &reader, piece, &stream);
		compare(&stream, &datagram, true, false);
	}
	return 0;
}
