package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
)

// load returns the packages of the module at root that other modules can import,
// as they are on linux/amd64. Examples promise nothing.
func load(root string) ([]*types.Package, error) {
	all, err := goList(root, `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./...")
	if err != nil {
		return nil, err
	}
	var paths []string
	for path := range strings.FieldsSeq(all) {
		if !isInternal(path) && !strings.Contains(path, "/examples/") {
			paths = append(paths, path)
		}
	}
	compiled, err := goList(root, "{{.ImportPath}} {{.Export}}", append([]string{"-export"}, paths...)...)
	if err != nil {
		return nil, err
	}
	files := map[string]string{}
	for line := range strings.Lines(compiled) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		files[path] = file
	}
	from := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
	packages := make([]*types.Package, len(paths))
	for i, path := range paths {
		if packages[i], err = from.Import(path); err != nil {
			return nil, err
		}
	}
	return packages, nil
}

func isInternal(path string) bool { return strings.Contains(path+"/", "/internal/") }

func goList(dir, format string, args ...string) (string, error) {
	cmd := exec.Command("go", append([]string{"list", "-f", format}, args...)...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	cmd.Env = append(cmd.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0")
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go list: %w", err)
	}
	return string(out), nil
}
