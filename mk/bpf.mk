# BPF objects, and the skeletons that embed them in their loaders.

SKELETONS := $(BUILD)/gen/weft.skel.h $(BUILD)/gen/tap.skel.h $(BUILD)/gen/flood.skel.h $(BUILD)/gen/wire.skel.h
# When clang merges the common ends of branches, it may keep the address of a context's field in a
# register, which the verifier refuses.
BPF_CFLAGS := -target bpf -mcpu=v3 -std=gnu11 -O2 -g $(WARNINGS) -Iinclude -I. \
	-idirafter /usr/include/$(shell $(CC) -dumpmachine) \
	-mllvm -simplifycfg-sink-common=false -fdebug-prefix-map=$(CURDIR)=.

vpath %.bpf.c bpf tools/bench
$(BUILD)/bpf/%.bpf.o: %.bpf.c
	@mkdir -p $(@D)
	$(CLANG) $(BPF_CFLAGS) -MMD -MP -c $< -o $@
	$(LLVM_STRIP) -g $@

$(BUILD)/gen/%.skel.h: $(BUILD)/bpf/%.bpf.o
	@mkdir -p $(@D)
	$(BPFTOOL) gen skeleton $< name $*_bpf > $@

$(BUILD)/obj/agent/datapath/object.o $(BUILD)/san/agent/datapath/object.o: $(BUILD)/gen/weft.skel.h
$(BUILD)/obj/agent/datapath/tap.o $(BUILD)/san/agent/datapath/tap.o: $(BUILD)/gen/tap.skel.h
