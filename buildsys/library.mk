# Builds libgpuloss, for `make lib` and for pip alike. docs/c-library.md has the settings.
BUILD = build/libgpuloss
PREFIX ?= /usr/local
OBJCOPY ?= objcopy
CUDA_HOME ?= $(CUDA_PATH)
NVCC_CANDIDATES := $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc,nvcc /usr/local/cuda/bin/nvcc)
NVCC ?= $(firstword $(shell for file in $(NVCC_CANDIDATES); do command -v $$file; done))
DEFAULT_ARCHITECTURES = 7.5 8.0 9.0 10.0 12.0

version_part = $(shell sed -n 's/^.define GPULOSS_VERSION_$(1) //p' csrc/include/gpuloss.h)
VERSION := $(call version_part,MAJOR).$(call version_part,MINOR).$(call version_part,PATCH)
# Not the version's: no release breaks the ABI.
SONAME := libgpuloss.so.1

# Each of these files declares the loss of its name, and its folder is its family. A family is
# compiled as one unit, and so is a folder of csrc/cuda, since nvcc spends a second on the headers.
LOSS_FILES := $(sort $(wildcard csrc/losses/*/*.h))
FAMILIES := $(sort $(notdir $(patsubst %/,%,$(dir $(LOSS_FILES)))))
files_of = $(strip $(foreach file,$(LOSS_FILES),$(if $(filter %/$(1)/,$(dir $(file))),$(file))))
listing = '-DGL_LOSSES(X)=$(foreach name,$(basename $(notdir $(1))),X($(name)))'
of_losses = $(call listing,$(1)) '-DGL_FAMILY="$(2)"'
of_family = $(call of_losses,$(call files_of,$(1)),$(BUILD)/objects/$(1).h)
LISTED := $(call listing,$(LOSS_FILES))
LISTING := core/call/registry.c host/float32.c host/float64.c cuda/backend.cu

C_FILES := $(filter-out %/instance.c,$(wildcard csrc/*/*.c csrc/*/*/*.c))
KERNEL_FOLDERS := $(sort $(patsubst csrc/%/,%,$(dir $(wildcard csrc/cuda/*/*.cu))))
instances = $(FAMILIES:%=$(BUILD)/objects/$(1)/%.o)

COMMA := ,
HASH := \#
INCLUDES := -I. -Icsrc -Icsrc/include
OBJECTS := $(C_FILES:csrc/%=$(BUILD)/objects/%.o) $(call instances,float32) $(call instances,float64)
COMPILE_C := $(CC) -std=c11 -O2 -fPIC -fvisibility=hidden -ffp-contract=off \
  -DGL_WITH_CUDA=$(if $(NVCC),1,0) $(CFLAGS) $(INCLUDES)
LIBRARIES := -lm -lpthread

ifneq ($(NVCC),)
machine_code = $(subst .,,$(1))
KNOWN_CODES := $(shell $(NVCC) --list-gpu-code)
if_known = $(if $(filter sm_$(call machine_code,$(1)),$(KNOWN_CODES)),$(1))
known_of = $(strip $(foreach name,$(1),$(call if_known,$(name))))
VISIBLE := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sort -nu)
ARCHITECTURES ?= $(or $(call known_of,$(VISIBLE)),$(call known_of,$(DEFAULT_ARCHITECTURES)))
PTX ?= $(lastword $(ARCHITECTURES))
# An older card's instructions and plans, as machine code for the card at hand.
IMITATED := $(call machine_code,$(GPULOSS_IMITATE))
virtual = compute_$(or $(IMITATED),$(1))
GENCODE := $(if $(IMITATED),-DGL_IMITATED=$(IMITATED)) \
  $(foreach code,$(call machine_code,$(ARCHITECTURES)),-gencode=arch=$(call virtual,$(code)),code=sm_$(code)) \
  $(foreach code,$(call machine_code,$(PTX)),-gencode=arch=$(call virtual,$(code)),code=$(call virtual,$(code)))
# The library's own products need instructions that only machine code for "9.0a" has.
HOPPER := $(if $(IMITATED),,$(filter 9.0 9.0a,$(ARCHITECTURES)))
cuda_for = $(NVCC) -std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden -Xfatbin=-compress-all $(1) \
  -DGL_WITH_HOPPER=$(if $(HOPPER),1,0) $(NVCCFLAGS) $(INCLUDES)
COMPILE_CUDA := $(call cuda_for,$(GENCODE))

UNITS := $(filter-out $(if $(HOPPER),,cuda/hopper),$(KERNEL_FOLDERS)) cuda/backend.cu
OBJECTS := $(UNITS:%=$(BUILD)/objects/%.o) $(call instances,kernels) $(OBJECTS)
# A dry run names the toolkit's library folders, even where nvcc is only a wrapper script.
CUDA_FOLDERS := $(filter-out %/stubs,$(filter -L%,$(shell $(NVCC) --dryrun unused.o 2>&1 | tr -d '"')))
TOOLKIT := $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_FOLDERS += $(addprefix -L,$(wildcard $(TOOLKIT)/lib64 $(TOOLKIT)/lib))
LIBRARIES += $(CUDA_FOLDERS) -lcudart_static -lstdc++ -ldl -lrt
COMPILER_VERSION := $(lastword $(shell $(NVCC) --version))
endif

.PHONY: lib shared install lint FORCE
.DELETE_ON_ERROR:
.SUFFIXES:
lib: $(addprefix $(BUILD)/,lib/libgpuloss.so lib/libgpuloss.a lib/pkgconfig/gpuloss.pc include/gpuloss.h)
	@echo "libgpuloss $(VERSION) is in $(BUILD), with $(if $(NVCC),kernels for $(ARCHITECTURES),host code alone)."

shared: $(BUILD)/lib/libgpuloss.so

install: lib
	for part in include lib; do mkdir -p "$(DESTDIR)$(PREFIX)/$$part" && \
	  cp -RP --remove-destination $(BUILD)/$$part/* "$(DESTDIR)$(PREFIX)/$$part/" || exit 1; done

-include $(OBJECTS:.o=.d)

# Each is rewritten only when its text changes, which then rebuilds what depends on it.
SETTINGS := $(BUILD)/objects/settings
LIST := $(BUILD)/objects/losses
$(SETTINGS): TEXT = $(COMPILE_C) $(COMPILE_CUDA) $(COMPILER_VERSION) $(LDFLAGS)
$(LIST): TEXT = $(LOSS_FILES)
FAMILY_HEADERS := $(FAMILIES:%=$(BUILD)/objects/%.h)
FOLDER_UNITS := $(KERNEL_FOLDERS:%=$(BUILD)/objects/%.cu)
including = $(patsubst %,$(HASH)include "%"\n,$(1))
$(FAMILY_HEADERS): TEXT = $(call including,$(call files_of,$(basename $(@F))))
$(FOLDER_UNITS): TEXT = $(call including,$(sort $(wildcard csrc/cuda/$(basename $(@F))/*.cu)))
$(SETTINGS) $(LIST) $(FAMILY_HEADERS) $(FOLDER_UNITS): FORCE
	@mkdir -p $(@D) $(sort $(dir $(OBJECTS))) $(BUILD)/include $(BUILD)/lib/pkgconfig
	@printf '%b' '$(TEXT)' | cmp -s - $@ || printf '%b' '$(TEXT)' > $@

$(LISTING:%=$(BUILD)/objects/%.o): $(LIST)
$(LISTING:%=$(BUILD)/objects/%.o): DEFINES = $(LISTED)
compile = @echo compiling $(@:$(BUILD)/objects/%.o=%) && $(1) $(DEFINES) -MMD -MP -c $< -o $@

$(BUILD)/objects/%.c.o: csrc/%.c $(SETTINGS)
	$(call compile,$(COMPILE_C))

$(BUILD)/objects/%.cu.o: csrc/%.cu $(SETTINGS)
	$(call compile,$(COMPILE_CUDA))

$(BUILD)/objects/cuda/hopper.o: COMPILE_FOLDER = $(call cuda_for,-gencode=arch=compute_90a$(COMMA)code=sm_90a)
$(FOLDER_UNITS:.cu=.o): %.o: %.cu $(SETTINGS)
	$(call compile,$(or $(COMPILE_FOLDER),$(COMPILE_CUDA)))

$(BUILD)/objects/float32/%.o: csrc/host/instance.c $(BUILD)/objects/%.h $(SETTINGS)
	$(call compile,$(COMPILE_C) $(call of_family,$*) -DGL_BITS=32)

$(BUILD)/objects/float64/%.o: csrc/host/instance.c $(BUILD)/objects/%.h $(SETTINGS)
	$(call compile,$(COMPILE_C) $(call of_family,$*) -DGL_BITS=64)

$(BUILD)/objects/kernels/%.o: csrc/cuda/instance.cu $(BUILD)/objects/%.h $(SETTINGS)
	$(call compile,$(COMPILE_CUDA) $(call of_family,$*))

$(BUILD)/lib/libgpuloss.so: $(OBJECTS)
	@echo linking $(SONAME)
	@echo '{ global: gpuloss_*; local: *; };' > $(BUILD)/objects/exports
	@$(CC) -shared -Wl,-soname,$(SONAME),--version-script,$(BUILD)/objects/exports,--no-undefined \
	  $(LDFLAGS) $^ $(LIBRARIES) -o $(@D)/$(SONAME)
	@ln -sf $(SONAME) $@

# Merged into one object, whose other symbols can then be local.
$(BUILD)/lib/libgpuloss.a: $(OBJECTS)
	@$(LD) -r --force-group-allocation $^ -o $(BUILD)/objects/gpuloss.o
	$(OBJCOPY) --wildcard --keep-global-symbol='gpuloss_*' $(BUILD)/objects/gpuloss.o
	$(AR) rcs $@ $(BUILD)/objects/gpuloss.o

$(BUILD)/include/gpuloss.h: csrc/include/gpuloss.h $(SETTINGS)
	cp $< $@

# Relative to itself, so the folder may be used where it is, or moved.
$(BUILD)/lib/pkgconfig/gpuloss.pc: csrc/include/gpuloss.h $(SETTINGS)
	printf '%s\n' 'prefix=$${pcfiledir}/../..' 'libdir=$${prefix}/lib' '' 'Name: gpuloss' \
	  'Description: Fused loss functions and their gradients' 'Version: $(VERSION)' \
	  'Cflags: -I$${prefix}/include' 'Libs: -L$${libdir} -lgpuloss' 'Libs.private: $(LIBRARIES)' > $@

# Every C file and every loss on its own, with clang-tidy and with warnings as errors.
STRICT := -std=c11 -Wall -Wextra -Wdouble-promotion -Werror $(INCLUDES)
check = @clang-tidy --quiet $(1) -- $(STRICT) $(2) $(3) 2>/dev/null && \
  for choice in $(3) $(4); do $(CC) $(STRICT) $(2) $$choice -O2 -c $(1) -o /dev/null || exit 1; done
lint: $(addprefix lint/,$(C_FILES) $(wildcard tests/c/*.c examples/c/*.c) $(LOSS_FILES))
lint/%.c: FORCE
	$(call check,$*.c,$(LISTED),-DGL_WITH_CUDA=1,-DGL_WITH_CUDA=0)
lint/%.h: FORCE
	$(call check,csrc/host/instance.c,$(call of_losses,$*.h,$*.h),-DGL_BITS=32,-DGL_BITS=64)
